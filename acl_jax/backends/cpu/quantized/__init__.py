"""The CPU planners for 8-bit tensors."""
