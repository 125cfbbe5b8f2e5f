"""A few small calls with answers from NumPy, which tell a driver that miscompiles our kernels.

Between them they use what drivers have got wrong, or easily could: arrays of structs in registers,
vector loads, local memory with barriers, and structs as arguments. The values are small whole
numbers, so every order of summing gives the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from acl_jax.core.call import Call, Operand, dense_strides
from acl_jax.core.geometry import Geometry
from acl_jax.tensor.sweep import Sweep

_SIDE = 8
RING = (0, 0), (1, 1), (1, 1), (0, 0)


class KnownAnswer(NamedTuple):
    """An operator on NHWC images. `settings` stand in for the tuner's, to reach certain kernels."""

    operator: str
    operands: tuple[np.ndarray | None, ...]
    options: Mapping[str, object]
    answer: np.ndarray
    settings: Mapping[str, str]

    def call(self) -> Call:
        """Its operands are constants, so its job has no inputs."""
        operands = tuple(
            None if x is None else Operand(x.shape, x.dtype, dense_strides(x.shape), value=x)
            for x in self.operands
        )
        result = Operand.fresh(self.answer.shape, self.answer.dtype)
        return Call(self.operator, operands, (result,), {"layout": "NHWC", **self.options}, "")

    def why_wrong(self, got: np.ndarray) -> str | None:
        wrong = np.count_nonzero(got != self.answer)
        return f"{self.operator} has {wrong} of {got.size} values wrong" if wrong else None


def known_answers() -> list[KnownAnswer]:
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 10, (2, _SIDE, _SIDE, 8)).astype(np.float32)
    w = rng.integers(-3, 4, (3, 3, 8, 32)).astype(np.float32)
    windows = sliding_window_view(x, (3, 3), axis=(1, 2))
    blocks = x.reshape(2, _SIDE // 2, 2, _SIDE // 2, 2, 8).swapaxes(2, 3)
    strided, whole = Sweep(_SIDE, 3, window=3, stride=2), Sweep(_SIDE, 1, window=_SIDE, stride=1)
    return [
        KnownAnswer(
            "max_pool",
            (x,),
            {"rows": strided, "columns": strided},
            windows[:, ::2, ::2].max((-2, -1)),
            {},
        ),
        KnownAnswer(
            "avg_pool",
            (x,),
            {"rows": whole, "columns": whole, "exclude_padding": False},
            x.mean((1, 2), keepdims=True),
            {"method": "windows"},
        ),
        KnownAnswer(
            "conv2d",
            (x, w, None, None),
            {"geometry": Geometry(), "activation": None},
            np.einsum("nyxchw,hwcf->nyxf", windows, w),
            {"cut": "32x32x16 in 4x4"},
        ),
        KnownAnswer(
            "space_to_depth",
            (x,),
            {"block": (2, 2)},
            blocks.reshape(2, _SIDE // 2, _SIDE // 2, 32),
            {},
        ),
        KnownAnswer(
            "pad",
            (x,),
            {"widths": RING, "mode": "reflect"},
            np.pad(x, RING, "reflect"),
            {},
        ),
    ]
