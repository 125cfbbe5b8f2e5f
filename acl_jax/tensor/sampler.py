"""The static part of `grid_sample` and `crop_and_resize`, which their planners read too."""

from __future__ import annotations

from typing import NamedTuple


class Sampler(NamedTuple):
    is_nearest: bool
    padding: str = "zeros"
    aligns_corners: bool = False
    # Whether it gives the derivative in the grid's y, and in its x, in place of the value.
    slopes: tuple[bool, bool] = (False, False)

    def scale_and_shift(self, length: int) -> tuple[float, float]:
        """A grid's coordinate `g` lies at pixel `(g + 1) * scale + shift`."""
        return ((length - 1) / 2, 0) if self.aligns_corners else (length / 2, -0.5)
