"""The GPU planners for 8-bit tensors."""
