"""Estimates whether a layer is faster on our CPU kernels than the equations that it replaces."""

from __future__ import annotations

# Tests and fuzzers set this, so that their tiny layers reach the kernels.
every_layer_pays = False
