"""The operators for 8-bit tensors."""
