"""Runs the kernels for matrix units on small shapes, and AMX's on the model of its instructions."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acl_jax.backends.cpu import isa, matrix_units
from acl_jax.backends.cpu.conv import bfloat16 as conv_bfloat16
from acl_jax.backends.cpu.matmul import bfloat16 as matmul_bfloat16
from acl_jax.backends.cpu.quantized import weights as int8_weights


@contextlib.contextmanager
def forcing(unit):
    """Planners take `"model"` or the processor's `"own"` unit, wherever it is permitted."""
    with pytest.MonkeyPatch.context() as patch:
        if unit == "model":
            patch.setattr(matrix_units, "tile_unit", lambda isa: "model_of_amx")
        patch.setattr(matrix_units, "_TIMES", dict.fromkeys(matrix_units._TIMES, 1e-6))
        patch.setattr(int8_weights, "_UNIT_STEP", dict.fromkeys(int8_weights._UNIT_STEP, 1e-6))
        patch.setattr(int8_weights, "_FETCH", 0)
        for name in "_ROUND_INPUT", "_ROUND_WEIGHTS", "_FINISH", "_FETCH":
            patch.setattr(conv_bfloat16, name, 0)
        for name in "_ROUND", "_FINISH":
            patch.setattr(matmul_bfloat16, name, 0)
        jax.clear_caches()
        yield
    jax.clear_caches()


def backends_with(unit):
    """The instruction sets on which that unit multiplies bfloat16s."""
    names = [name for name in isa.allowed() if name != "neon" or unit == "own"]
    found = [f"cpu:{name}" for name in names if unit == "model" or isa.load(name).has("bf16")]
    return found or pytest.skip("this processor has no bfloat16 instructions")


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)
