"""Each module is one rewrite of a graph. `pipeline.py` gives their order."""
