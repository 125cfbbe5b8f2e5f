"""The operators that multiply two traced operands."""
