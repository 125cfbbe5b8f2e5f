"""The CPU planners for pooling and resizing."""
