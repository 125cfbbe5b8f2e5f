"""The GPU planners for pooling and resizing."""
