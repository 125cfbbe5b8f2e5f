"""The CPU planners for normalization."""
