"""The GPU planners for products of two traced operands."""
