"""The GPU planners for regions of interest and boxes."""
