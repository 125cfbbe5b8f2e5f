"""`pad`, and `fill_border`, which is padding done in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.backend import choose
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.fill import as_fill, encode_constant, fill_scalar, parse_constants
from acl_jax.ops.operands import parse_out, wrap_result, write_out
from acl_jax.tensor.arguments import Pair, integer, one_of, require_static, sides
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.cutout import Cutout
from acl_jax.tensor.layout import parse_layout, require_image
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack

Widths = tuple[Pair, ...]  # (before, after) for each of the last axes


@tensor_operator
def pad(
    x: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    out: SubTensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`numpy.pad`, for any rank and dtype. Padding `[a b c]` by two on each side gives:

        constant   k k a b c k k        edge  a a a b c c c
        reflect    c b a b c b a        wrap  b c a b c a b
        symmetric  b a a b c c b

    On a `QTensor`, `constant_values` is a real value. With `out`, the result is written into that
    view and its parent is returned.
    """
    source = unpack("x", x)
    widths = _parse_widths(pad_width, len(source.shape))
    mode = one_of("mode", mode, _PAD_MODES, {"replicate": "edge"})
    quantization, choice = source.quantization, choose(backend)
    target = parse_out(out, quantization)
    if quantization and quantization.axis is not None and any(widths[quantization.axis]):
        raise ValidationError(
            f"axis {quantization.axis} has a scale per channel, so it cannot be padded"
        )
    fill, stored = _parse_fill(constant_values, source, mode)
    if not any(map(any, widths)):
        return wrap_result(write_out(source.dense(), target), quantization, target)

    first = next(axis for axis, width in enumerate(widths) if any(width))
    widths = widths[first:]
    values = _pad.bind(source, backend=choice, out=target, widths=widths, mode=mode, fill=fill)
    if stored:
        cutout = target.cutout if target else None
        values = _overwrite_margins(values, cutout, widths, stored[first:])
    return wrap_result(values, quantization, target)


@tensor_operator
def fill_border(
    x: Any,
    border: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    layout: str = "NHWC",
    backend: str | None = None,
) -> Tensor:
    """Rewrites the outer ring of each image, in place whenever XLA may reuse `x`.

    `constant` writes `constant_values`, `replicate` (or `edge`) the nearest pixel inside the ring,
    and `undefined` nothing. On a `SubTensor` the ring lies around the view, and the parent is
    returned. A rank-2 array is one plane.
    """
    source, layout = unpack("x", x), parse_layout(layout)
    mode = one_of("mode", mode, ("constant", "replicate", "undefined"), {"edge": "replicate"})
    widths: Widths = sides("border", border)
    if len(source.shape) != 2:
        require_image(source.shape, layout)
        widths += ((0, 0),) if layout == "NHWC" else ()
    bordered = _grow_by_border(source, widths) if isinstance(x, SubTensor) else source
    choice = choose(backend)
    if parse_constants(constant_values).ndim:
        raise ValidationError(f"constant_values must be one number, got {constant_values!r}")
    fill, stored = _parse_fill(constant_values, bordered, mode)
    options: dict[str, Any] = {
        "widths": widths,
        "mode": "edge" if mode == "replicate" else "constant",
    }
    _fill_border_shape(Struct(bordered.shape, bordered.dtype), **options)
    if mode == "undefined" or not any(map(any, widths)):
        return source.as_parent(source.array)

    values = _fill_border.bind(
        bordered, backend=choice, out=bordered, fill=fill, in_place=True, **options
    )
    if stored:
        values = _overwrite_margins(values, bordered.cutout, widths, stored[-len(widths) :])
    return source.as_parent(values)


def copy_into(x: object, out: SubTensor, *, backend: str | Choice | None) -> jax.Array:
    """Copies `x` into the view `out` and returns its parent.

    It is a `pad` by nothing, because XLA's own update is slow along the last axis.
    """
    options: dict[str, Any] = {"widths": ((0, 0),), "mode": "constant", "fill": b""}
    parent: jax.Array = _pad.bind(
        unpack("x", x), backend=backend, out=unpack("out", out), **options
    )
    return parent


_PAD_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def _parse_widths(pad_width: Any, rank: int) -> Widths:
    require_static("pad_width", pad_width)
    if isinstance(pad_width, dict):
        per_axis = [(0, 0)] * rank
        for axis, width in pad_width.items():
            if not -rank <= integer("an axis in pad_width", axis) < rank:
                raise ValidationError(f"pad_width names axis {axis}, but x has rank {rank}")
            per_axis[axis] = _parse_widths(width, 1)[0]
        return tuple(per_axis)
    try:
        table = np.broadcast_to(np.asarray(pad_width), (max(rank, 1), 2))[:rank]
    except ValueError:
        raise ValidationError(
            f"pad_width must be an integer, (before, after), or {rank} such pairs, one for each "
            f"axis of x; got {pad_width!r}"
        ) from None
    return tuple(
        (integer("pad_width", a, 0), integer("pad_width", b, 0)) for a, b in table.tolist()
    )


def _parse_fill(value: object, x: Parts, mode: str) -> tuple[bytes, list[list[AnyArray]]]:
    """Parses `constant_values` into the kernel's `fill`, and constants to write after it.

    The second is empty unless the constants are traced or differ. It then has one for each axis and
    side.
    """
    if mode != "constant":
        return b"", []
    given, rank = parse_constants(value), len(x.shape)
    if given.ndim == 0:
        stored = [[encode_constant(given, x)] * 2] * rank
    elif given.shape in ((1,), (2,), (1, 1), (1, 2), (rank, 1), (rank, 2)):
        table = given.reshape(-1, given.shape[-1])
        stored = [
            [encode_constant(table[axis % len(table), side], x) for side in (0, -1)]
            for axis in range(rank)
        ]
    else:
        raise ValidationError(
            f"constant_values must be a number, (before, after), or {rank} such pairs; "
            f"got shape {given.shape}"
        )
    fills = {as_fill(constant) for pair in stored for constant in pair}
    return (fills.pop() or b"", []) if len(fills) == 1 and None not in fills else (b"", stored)


def _overwrite_margins(
    array: jax.Array, cutout: Cutout | None, widths: Widths, stored: Sequence[Sequence[AnyArray]]
) -> jax.Array:
    """Writes each side's constant; as in NumPy, the later axis wins at the corners."""
    cutout = cutout or Cutout((), ())
    coords, shape = cutout.coords(array.shape), cutout.shape(array.shape)
    for axis, (before, after), pair in zip(range(-len(widths), 0), widths, stored, strict=True):
        for offset, width, constant in (0, before, pair[0]), (shape[axis] - after, after, pair[1]):
            start, size = list(coords), list(shape)
            start[axis], size[axis] = start[axis] + offset, width
            if width:
                margin = Cutout(tuple(start), tuple(size))
                array = margin.write(array, jnp.broadcast_to(constant, size))
    return array


def _grow_by_border(view: Parts, widths: Widths) -> Parts:
    """The view with the border around it, which must fit in the parent."""
    ring = _per_axis(widths, len(view.shape))
    coords = [start - before for start, (before, _) in zip(view.coords, ring, strict=True)]
    try:
        cutout = Cutout.inside(view.array.shape, coords, _padded_shape(view.shape, widths))
    except ValidationError:
        raise ValidationError(
            f"border {widths[:2]} around the view of shape {view.shape} at {view.coords} does not "
            f"fit in its parent, of shape {view.array.shape}"
        ) from None
    return Parts(view.array, cutout if cutout.rank else None, view.parent_quantization)


def _per_axis(widths: Widths, rank: int) -> Widths:
    """Extends `widths` with zeros for the leading axes."""
    return ((0, 0),) * (rank - len(widths)) + widths


def _padded_shape(shape: Sequence[int], widths: Widths) -> tuple[int, ...]:
    return tuple(n + sum(w) for n, w in zip(shape, _per_axis(widths, len(shape)), strict=True))


def _pad_shape(x: Struct, *, widths: Widths, mode: str, fill: bytes) -> Struct:
    for axis, width in enumerate(_per_axis(widths, x.ndim)):
        if mode != "constant" and any(width) and x.shape[axis] == 0:
            raise ValidationError(f"axis {axis} of x is empty, so only mode 'constant' can pad it")
    return Struct(_padded_shape(x.shape, widths), x.dtype)


def _pad_definition(x: jax.Array, *, widths: Widths, mode: str, fill: bytes) -> jax.Array:
    if mode == "constant":
        config = [(before, after, 0) for before, after in _per_axis(widths, x.ndim)]
        return lax.pad(x, fill_scalar(fill, x.dtype), config)
    for axis, (before, after) in zip(range(-len(widths), 0), widths, strict=True):
        if before or after:
            length = x.shape[axis]
            margins = (jnp.arange(-before, 0), length + jnp.arange(after))
            head, tail = (
                jnp.take(x, _source_index(m, length, mode), axis, mode="clip") for m in margins
            )
            x = jnp.concatenate([head, x, tail], axis)
    return x


def _source_index(position: jax.Array, length: int, mode: str) -> jax.Array:
    """The index that a position outside the axis copies."""
    if mode == "edge" or length == 1:
        return jnp.clip(position, 0, length - 1)
    if mode == "wrap":
        return position % length
    period = 2 * length - (2 if mode == "reflect" else 0)
    phase = position % period
    return jnp.where(phase < length, phase, period - phase - (mode == "symmetric"))


def _fill_border_shape(x: Struct, *, widths: Widths, mode: str, **_: object) -> Struct:
    for name, length, width in zip(
        ("height", "width"), x.shape[-len(widths) :], widths, strict=False
    ):
        if sum(width) > length:
            raise ValidationError(f"border {width} is more than the image's {name}, {length}")
        if mode == "edge" and any(width) and sum(width) == length:
            raise ValidationError(
                f"border {width} covers the image's {name} and leaves nothing to replicate"
            )
    return Struct(x.shape, x.dtype)


def _interior_cutout(shape: Sequence[int], widths: Widths) -> Cutout:
    """What lies inside the border."""
    sizes = zip(shape[-len(widths) :], widths, strict=True)
    return Cutout(tuple(before for before, _ in widths), tuple(n - sum(w) for n, w in sizes))


def _fill_border_definition(x: jax.Array, *, in_place: bool, **options: Any) -> jax.Array:
    return _pad_definition(_interior_cutout(x.shape, options["widths"]).read(x), **options)


def _fill_border_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array]:
    widths, mode = options["widths"], options["mode"]
    inside = Parts(tangents[0], _interior_cutout(tangents[0].shape, widths))
    return (
        _fill_border.bind(operands[0], backend=backend, **options),
        _pad.bind(inside, backend=backend.lenient(), widths=widths, mode=mode, fill=b""),
    )


_BATCH = Batch("*->*", lambda options: len(options["widths"]))
_pad = Operator("pad", _pad_shape, _pad_definition, _BATCH, linear={0: "pad_adjoint"})
_fill_border = Operator(
    "fill_border", _fill_border_shape, _fill_border_definition, _BATCH, jvp=_fill_border_jvp
)
