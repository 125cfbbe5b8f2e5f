"""`accelerate` and `explain`: a function is read into a graph, rewritten by passes, and run."""
