"""The CPU planners for products of two traced operands."""
