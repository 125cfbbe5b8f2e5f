"""Whole models in 8 bits: `calibrate` measures a float graph, and `rewrite` converts it."""
