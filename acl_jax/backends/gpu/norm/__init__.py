"""The GPU planners for normalization."""
