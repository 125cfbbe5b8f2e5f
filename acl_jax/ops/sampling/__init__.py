"""The operators for pooling and resizing."""
