"""The operators for regions of interest and boxes."""
