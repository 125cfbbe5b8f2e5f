"""Finds formulas in a graph: `patterns` describes them and `matcher` searches for them.

`piecewise` and `terms` give a function of one value a normal form, whatever its spelling.
"""
