"""The operators for padding and reordering."""
