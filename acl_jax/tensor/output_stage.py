"""The parameters that turn a quantized layer's int32 sums into its result.

`apply_stage` in `ops/quantized/requantize.py` defines the arithmetic.
"""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.tensor.quantization import QuantizationInfo, parameters


@dataclasses.dataclass(frozen=True, repr=False)
class OutputStage:
    """ACL's output stage: how a quantized layer scales, clips and rounds its sums.

    With `real = sum * scales[c] + (residual - residual_zero_point) * residual_scale`, each
    operation rounded to float32, the result is, by `kind`:

        sums          the sum itself
        real          clip(real, low, high)
        rounded       clip(round_half_even(real), low, high) + zero_point
        fixed_point   the same with ACL's two roundings of `sum * scales[c]`, and no residual
    """

    kind: Literal["sums", "real", "rounded", "fixed_point"] = "sums"
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.int32))
    scales: tuple[float, ...] = (1.0,)  # one, or one for each channel
    residual_scale: float = 0.0
    residual_zero_point: int = 0
    low: float = -np.inf
    high: float = np.inf
    zero_point: int = 0

    @classmethod
    def between(
        cls,
        x: QuantizationInfo,
        w: QuantizationInfo,
        residual: QuantizationInfo | None,
        result: QuantizationInfo | None,
        bounds: tuple[float, float],
        single_rounding: bool,
    ) -> OutputStage:
        """The output stage of a layer whose real result is clipped to `bounds`."""
        unit = parameters(result)[0] if result else np.float32(1)
        with np.errstate(over="ignore", under="ignore"):
            scales = parameters(x)[0] * parameters(w)[0].ravel() / unit
            residual_scale = parameters(residual)[0] / unit if residual else 0
        if max(scales.max(initial=0), residual_scale) >= (2.0**31 if result else np.inf):
            raise ValidationError(
                f"one step of x times one of w, or of the residual, is too large for the result's "
                f"scale of {unit:g}; the ratio must be below 2**31"
            )
        stage = cls("real", np.dtype(np.float32), tuple(scales.tolist()), float(residual_scale))
        if residual:
            stage = dataclasses.replace(stage, residual_zero_point=only_zero_point(residual))
        if result is None:
            return dataclasses.replace(stage, low=bounds[0], high=bounds[1])
        low, high = (_quantize_bound(bound, result) for bound in bounds)
        return dataclasses.replace(
            stage,
            kind="rounded" if single_rounding or residual else "fixed_point",
            dtype=result.dtype,
            low=low,
            high=high,
            zero_point=only_zero_point(result),
        )

    def multipliers_and_shifts(self) -> tuple[np.ndarray, np.ndarray]:
        """The scales as `multiplier * 2**(-31 - shift)`. A float32 fraction fits Q31 exactly."""
        fractions, exponents = np.frexp(np.asarray(self.scales, np.float64))
        vanishes = exponents < -31
        multipliers = np.where(vanishes, 0, fractions * 2**31).astype(np.int32)
        return multipliers, np.where(vanishes, 0, -exponents).astype(np.int32)

    def __repr__(self) -> str:
        return f"{self.kind}:{self.dtype}"


def only_zero_point(quantization: QuantizationInfo) -> int:
    """The zero point of a quantization that is known to have a single one."""
    assert isinstance(quantization.zero_point, int)
    return quantization.zero_point


def _quantize_bound(bound: float, result: QuantizationInfo) -> int:
    """An activation's bound, quantized less the zero point. ACL rounds its ties away from zero."""
    limits, zero_point = np.iinfo(result.dtype), only_zero_point(result)
    with np.errstate(over="ignore"):
        steps = float(np.float32(bound) / parameters(result)[0])
    rounded = np.trunc(steps + np.copysign(0.5, steps))
    return int(np.clip(rounded, limits.min - zero_point, limits.max - zero_point))
