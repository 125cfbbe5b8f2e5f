"""The GPU planners for padding and reordering."""
