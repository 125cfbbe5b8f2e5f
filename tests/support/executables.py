"""Compiles functions, and looks into the result."""

import re

import jax


def compiled(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile()


def custom_calls(function, *args):
    """The targets of the custom calls in the compiled program."""
    return re.findall(r'custom_call_target="([^"]+)"', compiled(function, *args).as_text())


def run_on_each(backends, function, *args):
    """The results of `function(*args, backend=...)` on each back end, compiled as one program."""
    return jax.jit(lambda *a: [function(*a, backend=name) for name in backends])(*args)
