"""The operators, by family: each one's function, shape rule, definition and derivatives.

A definition computes the result in `lax`. It is the `xla` back end, and what kernels must match.
"""
