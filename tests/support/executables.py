"""Looks into what XLA compiles."""

import re

import jax


def compiled(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile()


def custom_calls(function, *args):
    """The targets of the custom calls in the compiled program."""
    return re.findall(r'custom_call_target="([^"]+)"', compiled(function, *args).as_text())
