"""Reasons, common to several back ends, why a kernel cannot run a call."""

from __future__ import annotations

import jax
import numpy as np

from acl_jax.core.backend import Refusal
from acl_jax.core.call import Call

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


def unless_dtype(*names: str) -> Refusal:
    """Refuses a call whose first operand has any other dtype."""

    def why_unsupported(call: Call) -> str | None:
        dtype = call.operands[0].dtype
        return None if dtype.name in names else f"its kernel takes {', '.join(names)}, not {dtype}"

    return why_unsupported


def unless_whole_bytes(call: Call) -> str | None:
    dtype: np.dtype = call.operands[0].dtype
    if dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8:
        return f"its kernel moves whole bytes, and XLA packs several {dtype} values into one"
    return None
