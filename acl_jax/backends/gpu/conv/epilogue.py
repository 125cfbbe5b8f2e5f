"""How a convolution's sums become its result: the dtypes and numbers of `conv_common.cl`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.gpu.program import element
from acl_jax.backends.shapes.conv import FUNCTIONS, STAGES, activation_fields
from acl_jax.core.call import Call

_COLUMN = np.dtype([("w_zero", "i4"), ("multiplier", "i4"), ("shift", "i4"), ("scale", "f4")])


class Ending(NamedTuple):
    macros: dict[str, Any]
    fields: list[Any]  # from `stage` to the end of ConvPlan
    columns: np.ndarray | None = None


def float_ending(call: Call) -> Ending:
    x, w, bias, residual = call.operands[:4]
    function, a, b = activation_fields(call.options["activation"])
    is_clamp = FUNCTIONS[function] == "clamp"
    operands = {"X": x, "W": w, "BIAS": bias or x, "RESIDUAL": residual or x, "Y": call.result}
    macros: dict[str, Any] = {name: element(operand.dtype) for name, operand in operands.items()}
    macros |= {"QUANTIZED": 0, "ACTIVATION": 0 if is_clamp else function}
    with np.errstate(over="ignore"):
        numbers = np.array([b, a, 0] if is_clamp else [-np.inf, np.inf, a], np.float32)
    return Ending(macros, [0, 0, [(0, 0)] * 3, numbers])


def quantized_ending(call: Call) -> Ending:
    (x, w, _, residual), stage = call.operands[:4], call.options["stage"]
    x_zero, w_zero = call.options["zero_points"]
    columns = np.zeros(call.result.shape[-1], _COLUMN)
    w_flip, columns["w_zero"] = _encoding(w.dtype, np.asarray(w_zero))
    columns["multiplier"], columns["shift"] = stage.multipliers_and_shifts()
    columns["scale"] = stage.scales
    is_uniform = np.ptp(w_zero) == 0  # a zero of 0 sends the kernel to the table
    encodings = [
        _encoding(x.dtype, x_zero),
        (w_flip, columns["w_zero"][0] if is_uniform else 0),
        _encoding((residual or x).dtype, stage.residual_zero_point),
    ]
    numbers = np.array([stage.low, stage.high, stage.residual_scale], np.float32)
    macros: dict[str, Any] = dict.fromkeys(("X", "W", "RESIDUAL"), "UINT8")
    macros |= {"BIAS": "INT32", "Y": "UINT8" if stage.dtype.itemsize == 1 else "INT32"}
    fields = [STAGES.index(stage.kind), stage.zero_point, encodings, numbers]
    return Ending(macros | {"QUANTIZED": 1}, fields, columns)


def _encoding(dtype: np.dtype, zero_point: Any) -> tuple[int, Any]:
    flip = 128 if dtype.kind == "i" else 0
    return flip, zero_point + flip
