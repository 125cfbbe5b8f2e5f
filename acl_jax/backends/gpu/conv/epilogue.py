"""How a convolution's sums become its result: the dtypes and numbers of `conv_common.cl`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from acl_jax.backends.gpu.activation import describe_activation
from acl_jax.backends.gpu.program import declarations, element
from acl_jax.core.call import Call

_SIGN_BIT = 128  # flipping it turns an int8 into a uint8 that is this much larger


class Epilogue(NamedTuple):
    macros: dict[str, int | str]
    fields: dict[str, object]  # its part of a `ConvPlan`
    columns: np.ndarray | None = None  # the table of `Column`s, for a quantized layer


class _Encoding(NamedTuple):
    """A stored byte stands for `(byte ^ flip) - zero`."""

    flip: int = 0
    zero: int = 0

    @classmethod
    def of(cls, dtype: np.dtype, zero_point: int) -> _Encoding:
        flip = _SIGN_BIT if dtype.kind == "i" else 0
        return cls(flip, zero_point + flip)


def float_epilogue(call: Call) -> Epilogue:
    x, w, bias, residual = call.operands[:4]
    operands = {"X": x, "W": w, "BIAS": bias or x, "RESIDUAL": residual or x, "Y": call.result}
    macros: dict[str, int | str] = {name: element(each.dtype) for name, each in operands.items()}
    function, numbers = describe_activation(call)
    fields = {
        "stage": "sums",
        "zero_point": 0,
        **dict.fromkeys(("x_encoding", "w_encoding", "residual_encoding"), _Encoding()),
        **numbers,
    }
    return Epilogue(macros | {"QUANTIZED": 0, "ACTIVATION": function}, fields)


def quantized_epilogue(call: Call) -> Epilogue:
    (x, w, _, residual), stage = call.operands[:4], call.options["stage"]
    x_zero, w_zero = call.options["zero_points"]
    w_flip = _Encoding.of(w.dtype, 0).flip
    w_zeros = np.broadcast_to(w_zero, call.result.shape[-1]) + w_flip
    multipliers, shifts = map(np.asarray, stage.multipliers_and_shifts())
    columns = {
        "w_zero": w_zeros,
        "multiplier": multipliers,
        "shift": shifts,
        "scale": np.asarray(stage.scales),
    }
    fields = {
        "stage": stage.kind,
        "zero_point": stage.zero_point,
        "x_encoding": _Encoding.of(x.dtype, x_zero),
        # A zero of 0 sends the kernel to the table.
        "w_encoding": _Encoding(w_flip, w_zeros[0] if np.ptp(w_zero) == 0 else 0),
        "residual_encoding": _Encoding.of((residual or x).dtype, stage.residual_zero_point),
        "low": stage.low,
        "high": stage.high,
        "factor": stage.residual_scale,
    }
    macros: dict[str, int | str] = dict.fromkeys(("X", "W", "RESIDUAL"), "UINT8")
    macros |= {"BIAS": "INT32", "Y": "UINT8" if stage.dtype.itemsize == 1 else "INT32"}
    table = declarations("conv_common").table_of_columns("Column", columns)
    return Epilogue(macros | {"QUANTIZED": 1}, fields, table)
