"""The operators for normalization."""
