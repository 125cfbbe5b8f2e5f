"""The CPU planners for padding and reordering."""
