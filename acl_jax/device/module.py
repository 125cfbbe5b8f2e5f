"""The types and attributes of a StableHLO module, as plain Python and NumPy values."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from acl_jax.errors import BackendError

# MLIR's name and NumPy's for each dtype, in the order of PJRT's numbers for them, from 1.
_DTYPES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"},
    **{f"f8{x}": f"float8_{x.lower()}" for x in ("E5M2", "E4M3FN", "E4M3B11FNUZ")},
    **{f"f8{x}": f"float8_{x.lower()}" for x in ("E5M2FNUZ", "E4M3FNUZ")},
    **{"i4": "int4", "ui4": "uint4", "!stablehlo.token": "bool", "i2": "int2", "ui2": "uint2"},
    **{f"f8{x}": f"float8_{x.lower()}" for x in ("E4M3", "E3M4", "E8M0FNU")},
    "f4E2M1FN": "float4_e2m1fn",
}


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    number: int  # PJRT's for the dtype


def parse(code: bytes) -> ir.Module:
    module: ir.Module = stablehlo.deserialize_portable_artifact(mlir.make_ir_context(), code)
    return module


def type_of(value: ir.Value) -> Type:
    """A token is an empty array of booleans, as it is in JAX."""
    tensor = value.type
    if not isinstance(tensor, ir.RankedTensorType):
        return Type((0,), np.dtype(bool), 1)
    name = str(tensor.element_type)
    if name not in _DTYPES or not tensor.has_static_shape:
        raise BackendError(f"the OpenCL device has no arrays of type {tensor}")
    return Type(tuple(tensor.shape), jnp.dtype(_DTYPES[name]), list(_DTYPES).index(name) + 1)


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    """A number, a text, or a tuple of integers or of pairs of them."""
    if name not in op.attributes:
        return default
    found: Any = op.attributes[name]
    if isinstance(found, ir.DenseElementsAttr):
        return tuple(map(tuple, np.broadcast_to(found, found.type.shape).tolist()))
    return found.value if hasattr(found, "value") else tuple(found)


def constant(op: ir.Operation) -> np.ndarray:
    """A constant's value: a scalar, if all its elements are the same."""
    shape, dtype, _ = type_of(op.result)
    if dtype.kind in "biuf" and dtype.isbuiltin == 1:
        values = ir.DenseElementsAttr(op.attributes["value"])
        array = np.asarray(values)
        return np.array(array[(0,) * array.ndim] if values.is_splat else array, dtype)
    # MLIR gives other dtypes only as text: all the bytes, or else each number or its bits.
    text = str(op.get_asm(use_local_scope=True)).partition("dense<")[2].partition(">")[0]
    if text.startswith('"'):
        array = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        array = np.array([_number(x, part) for x in re.findall(r"[^][(), ]+", text)], part).view(
            dtype
        )
    return array.reshape(shape if array.size > 1 else ())


def _number(word: str, dtype: np.dtype) -> np.ndarray:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return np.array(float(word)).astype(dtype)
