"""Plans `matmul`."""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.activation import describe_activation
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.matmul.matrices import QUAD, QUAD_BYTES, Matrices, split_batch
from acl_jax.backends.gpu.matmul.tiles import choose_cut
from acl_jax.backends.gpu.program import Divisor, Program, divisor, divisors, element, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.tiling import Cut, Product
from acl_jax.backends.shapes.matmul import MatrixProduct
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, dense_strides
from acl_jax.core.job import Buffer


class Sweep(NamedTuple):
    """See `matmul_common.cl`, as for `Patches`."""

    outputs: Divisor = divisor(1)
    taps: Divisor = divisor(1)
    first: int = 0
    stride: int = 0
    dilation: int = 0
    length: int = 0
    pitch: int = 0


class Patches(NamedTuple):
    sweeps: tuple[Sweep, ...] = (Sweep(),)
    channels: Divisor = divisor(1)
    image: int = 0


class Products(NamedTuple):
    """`y = x @ w.T` for each member of a batch: both factors have the depth as their columns.

    Each factor has a step of 1 along one of its two axes, and the others along their columns.
    """

    batch: tuple[int, ...]
    rows: int
    columns: int
    depth: int
    x: Matrices
    w: Matrices
    residual: Matrices
    y: Matrices
    patches: Patches | None = None  # which x is, if its steps are zero

    @property
    def sizes(self) -> Product:
        return Product(self.rows, self.columns, self.depth, math.prod(self.batch))


@implements("matmul", why_unsupported=unless_dtype(*FLOATS), views="none")
def plan_matmul(call: Call, target: Target) -> list[Launch]:
    given = MatrixProduct.of(call)
    x, w, residual = (Matrices(0, *each) for each in (given.a, given.b, given.residual))
    lengths = given.rows, given.columns
    y = Matrices(0, dense_strides((*given.batch, *lengths))[:-2], given.columns, 1)
    products = Products(given.batch, *lengths, given.depth, x, w.transposed(), residual, y)
    return plan_products(call, products, choose_cut(products.sizes, target, x.column == 1))


def plan_products(call: Call, products: Products, cut: Cut) -> list[Launch]:
    """The call's first operands are x, w, the bias and the residual."""
    (x, w, bias, residual), sizes = call.operands[:4], products.sizes
    tile, split_depth = cut.tile, cut.split_depth(sizes)
    splits = ceil_div(sizes.depth, split_depth)
    source = _program(call, products, Cut(tile, splits))
    # Neighbouring items of the direct kernel should read neighbouring values of the larger factor.
    larger = products.x if sizes.rows > sizes.columns else products.w
    near = splits if larger.column == 1 and not tile.slice else 1
    tiles = divisors(
        near_splits=near,
        column_tiles=ceil_div(sizes.columns, tile.columns),
        row_tiles=ceil_div(sizes.rows, tile.rows),
        far_splits=splits // near,
    )
    row_quads = ceil_div(sizes.columns, QUAD)
    quads = divisors(near_splits=1, column_tiles=row_quads, row_tiles=sizes.rows, far_splits=1)
    matrices = {name: getattr(products, name) for name in ("x", "w", "residual", "y")}

    launches = []
    for part in split_batch(products.batch, **matrices):
        own, count = sizes._replace(groups=part.members), part.members * sizes.rows * row_quads
        plan = {
            "batch": part.batch,
            **part.operands,
            "members": part.members,
            "rows": sizes.rows,
            "columns": sizes.columns,
            "depth": sizes.depth,
            "splits": splits,
            "split_depth": split_depth,
            "has_bias": bias is not None,
            "has_residual": residual is not None,
            "patches": products.patches or Patches(),
            **describe_activation(call)[1],
        }
        partial = Buffer(QUAD_BYTES * count * splits) if splits > 1 else call.result
        buffers = [x, w, bias or x, residual or x, partial, call.result]
        items, group = tile.count(own) * splits * tile.items, tile.items if tile.slice else None
        launches.append(Launch(source, source.file, items, buffers, plan | tiles, group))
        if splits > 1:
            launches.append(Launch(source, "add_matmul_splits", count, buffers, plan | quads))
    return launches


def _program(call: Call, products: Products, cut: Cut) -> Program:
    x, w, bias, residual = call.operands[:4]
    operands = {"X": x, "W": w, "BIAS": bias or x, "RESIDUAL": residual or x, "Y": call.result}
    macros: dict[str, int | str] = {name: element(each.dtype) for name, each in operands.items()}
    for name, factor, rows in ("X", products.x, products.rows), ("W", products.w, products.columns):
        along_depth = macros[f"{name}_ALONG_DEPTH"] = factor.column == 1
        lines, length = (factor, products.depth) if along_depth else (factor.transposed(), rows)
        macros[f"{name}_QUADS"] = lines.has_quads(length)
    macros["SWEEPS"] = len((products.patches or Patches()).sweeps)
    if products.patches:
        macros["X_QUADS"] = products.patches.channels.value % QUAD == 0
    macros["Y_QUADS"] = all(y.has_quads(products.columns) for y in (products.residual, products.y))
    macros |= {name.upper(): value for name, value in cut.tile._asdict().items()}
    file = "matmul_tiled" if cut.tile.slice else "matmul_direct"
    return program(
        call, file, ACTIVATION=describe_activation(call)[0], SPLIT=cut.splits > 1, **macros
    )
