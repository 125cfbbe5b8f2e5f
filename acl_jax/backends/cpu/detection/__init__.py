"""The CPU planners for regions of interest and boxes."""
