"""For each of JAX's primitives, the bounds of its results from those of its operands.

A rule takes the equation and its operands' `Bounds`. A new family of graphs adds the primitives
that it needs to `RULES`.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.graphs.bounds import COMPUTED, CONSTANT, Bounds, finite_part

_FUNCTION_STEPS = 16  # the error of exp, log and the like, in roundings
_PRODUCT_STEPS = 4  # a quotient may be a product with a reciprocal, folded into another
_WINOGRAD_CHANNELS, _WINOGRAD_REACH, _WINOGRAD_ERROR = 8, 4, 4e-6
_IN_NUMPY = {
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [a for a in range(len(shape)) if a not in broadcast_dimensions]), shape
    ),
}


def _apply(eqn, *arrays):
    """The equation's own primitive in float64. Indices keep their dtype."""
    name = eqn.primitive.name
    if name in _IN_NUMPY:
        return np.asarray(_IN_NUMPY[name](*map(np.asarray, arrays), **eqn.params), np.float64)
    typed = [
        np.asarray(array, var.aval.dtype if _is_index(eqn, place) else np.float64)
        for place, (array, var) in enumerate(zip(arrays, eqn.invars, strict=True))
    ]
    params = {k: None if k == "preferred_element_type" else v for k, v in eqn.params.items()}
    with jax.enable_x64(True):
        if name == "scatter-add":  # whose parameters hold an addition in float32
            return np.asarray(lax.scatter_add(*typed, params["dimension_numbers"]))
        return jax.device_get(eqn.primitive.bind(*typed, **params))


def _is_index(eqn, place):
    return place == 1 and eqn.primitive.name in ("gather", "scatter-add")


def _apply_to(eqn, operands, part):
    """Applies the equation to `part` of each operand."""
    return _apply(eqn, *[x.low if _is_index(eqn, i) else part(x) for i, x in enumerate(operands)])


def _apply_to_fields(eqn, operands):
    parts = (lambda x: x.low), (lambda x: x.high), (lambda x: x.size)
    return [_apply_to(eqn, operands, part) for part in parts]


def _dtype(eqn):
    return eqn.outvars[0].aval.dtype


def _move(eqn, *operands):
    fields, source = _apply_to_fields(eqn, operands), max(x.source for x in operands)
    if eqn.primitive.multiple_results:
        return [Bounds(*each, source) for each in zip(*fields, strict=True)]
    return Bounds(*fields, source)


def _sum(eqn, *operands):
    low, high, size = _apply_to_fields(eqn, operands)
    is_open = _apply_to(eqn, operands, lambda x: x.is_open) > 0
    is_whole = _apply_to(eqn, operands, lambda x: ~x.is_whole) == 0
    terms = _apply_to(eqn, operands, lambda x: x.size > 0)
    return Bounds.between(low, high, is_open, size).round(_dtype(eqn), terms + 2, is_whole)


def _add(function, eqn, a, b):
    total = Bounds.of_corners(function, a, b, size=a.size + b.size)
    return total.round(_dtype(eqn), 2, a.is_whole & b.is_whole)


def _multiply(eqn, a, b):
    is_open = (~a.is_finite & b.holds_zero & ~b.is_exact) | (
        ~b.is_finite & a.holds_zero & ~a.is_exact
    )
    product = Bounds.of_corners(np.multiply, a, b, is_open=is_open, size=a.size * b.size)
    return product.round(_dtype(eqn), _PRODUCT_STEPS, a.is_whole & b.is_whole)


def _divide(eqn, a, b):
    # The sign of a zero is known only if it was given.
    is_open = b.holds_zero & ~(b.is_exact & (b.source != COMPUTED))
    is_open = is_open | (b.holds_zero & a.holds_zero & ~a.is_exact)
    size = a.size / np.minimum(np.abs(b.low), np.abs(b.high))
    quotient = Bounds.of_corners(np.divide, a, b, is_open=is_open, size=size)
    return quotient.round(_dtype(eqn), _PRODUCT_STEPS)


def _products(eqn, a, b):
    """A convolution or a matrix product."""
    apply = functools.partial(_apply, eqn)
    (a_middle, a_radius), (b_middle, b_radius) = (
        (finite_part(x.low + x.high) / 2, finite_part(x.high - x.low) / 2) for x in (a, b)
    )
    middle, size = apply(a_middle, b_middle), apply(a.size, b.size)
    radius = apply(a_radius, np.abs(b_middle) + b_radius) + apply(np.abs(a_middle), b_radius)
    is_open = False
    if not (a.is_finite.all() and b.is_finite.all()):
        # Zero times infinity is not judged: it may be padding, or a weight that a resize lacks.
        is_open = apply(~a.is_finite, b.holds_zero) + apply(a.holds_zero, ~b.is_finite) > 0
        is_open |= apply(a.is_open, np.ones_like(b.low)) + apply(np.ones_like(a.low), b.is_open) > 0
        if eqn.primitive.name != "dot_general":  # a transposed layer's gradient pads `b` instead
            is_open |= not b.is_finite.all() or max(eqn.params["lhs_dilation"]) > 1
        signs = (np.where(x.is_finite, np.sign(x.low), x.low) for x in (a, b))
        special = apply(*signs)
        middle, radius = np.where(np.isfinite(special), middle, special), finite_part(radius)
    is_whole = apply(~a.is_whole, b.size > 0) + apply(a.size > 0, ~b.is_whole) == 0
    total = Bounds.between(middle - radius, middle + radius, is_open, size)
    if _may_use_winograd(eqn, b):
        return total.widen(np.where(size > 0, _winograd_error(eqn, a, b), 0))
    return total.round(_dtype(eqn), apply(a.size > 0, b.size > 0) + _PRODUCT_STEPS, is_whole)


def _may_use_winograd(eqn, w):
    if eqn.primitive.name != "conv_general_dilated" or _dtype(eqn) != np.float32:
        return False
    _, channels, *window = (w.low.shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec)
    is_guarded = (w.source == CONSTANT and (w.is_whole.all() or (w.low >= 0).all())) or (
        lax.Precision.HIGHEST in (eqn.params["precision"] or ())
    )
    return window == [3, 3] and channels >= _WINOGRAD_CHANNELS and not is_guarded


def _winograd_error(eqn, x, w):
    """It mixes a tile's pixels and a filter's taps, so the largest of each counts."""
    numbers, nearby = eqn.params["dimension_numbers"], x.size
    for axis in numbers.lhs_spec[2:]:
        shifts = range(-_WINOGRAD_REACH, _WINOGRAD_REACH + 1)
        nearby = np.max([np.roll(nearby, shift, axis) for shift in shifts], 0)
    taps = np.broadcast_to(w.size.max(tuple(numbers.rhs_spec[2:]), keepdims=True), w.size.shape)
    return _WINOGRAD_ERROR * _apply(eqn, nearby, taps)


def _function(function, least, most, eqn, x, *, near_one=False):
    """With `near_one`, it is as accurate as a number near one, however small it is."""
    y = Bounds.of_corners(function, x)
    is_exponential = eqn.primitive.name in ("exp", "logistic")
    y = y.round(_dtype(eqn), _FUNCTION_STEPS + is_exponential * np.minimum(x.size, 100))
    info = jnp.finfo(_dtype(eqn))
    floor = 4 * float(info.eps if near_one else info.tiny)
    return y.widen(floor * (x.is_finite & (is_exponential | (x.size > 0)))).clip(least, most)


def is_gaussian(eqn):
    """Whether it is the `exp(-x * x)` in erf's derivative, which JAX 0.12 builds from bit casts."""
    body = eqn.params.get("call_jaxpr")
    return body is not None and body.jaxpr.debug_info.func_name == "exp_neg_sq"


def _gaussian(eqn, x):
    size = _magnitude(x)
    steps = _FUNCTION_STEPS + np.minimum(x.size**2, 100)
    y = Bounds.of_corners(lambda v: np.exp(-v * v), size).round(_dtype(eqn), steps)
    return [y.widen(4 * float(jnp.finfo(_dtype(eqn)).tiny)).clip(0, np.inf)]


def _magnitude(x):
    ends = Bounds.of_corners(np.abs, x)
    return Bounds.between(np.where(x.holds_zero, 0, ends.low), ends.high, x.is_open, x.size)


def _power(eqn, x, exponent=None):
    exponent = exponent or eqn.params["y"]
    base = x if exponent % 2 else _magnitude(x)
    is_open, size = x.holds_zero & (exponent < 0), x.size**exponent if exponent > 0 else None
    power = Bounds.of_corners(lambda v: v**exponent, base, is_open=is_open, size=size)
    rounded = power.round(_dtype(eqn), 2 * abs(exponent), x.is_whole & (exponent > 0))
    return rounded if exponent % 2 else rounded.clip(0, np.inf)


def _compare(function, eqn, a, b):
    outcome, is_open = Bounds.of_corners(function, a, b), a.is_open | b.is_open
    return Bounds.between(np.where(is_open, 0, outcome.low), np.where(is_open, 1, outcome.high))


def _equal(eqn, a, b):
    """Equal bounds count as equal values: JAX asks this of a maximum and its operands."""
    is_same = (a.low == b.low) & (a.high == b.high) & ~a.is_open
    may_be = ((a.low <= b.high) & (b.low <= a.high)) | a.is_open | b.is_open
    return Bounds.between(is_same.astype(float), may_be.astype(float))


def _negate(eqn, x):
    return Bounds.of_corners(np.logical_not, x)


def _select(eqn, which, if_false, if_true):
    def chosen(index):
        fields = zip(*[(x.low, x.high, x.size) for x in (if_false, if_true)], strict=True)
        return Bounds(*[np.where(index > 0, second, first) for first, second in fields])

    a, b = chosen(which.low), chosen(which.high)
    is_open = np.isnan(a.low) != np.isnan(b.low)
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    return Bounds.between(low, high, is_open, np.maximum(a.size, b.size))


def _convert(eqn, x):
    given, wanted = eqn.invars[0].aval.dtype, _dtype(eqn)
    if jnp.issubdtype(wanted, jnp.integer):
        return Bounds.of_corners(np.trunc, x, is_open=~(x.is_finite & (x.size < 2**30)))
    is_narrower = jnp.issubdtype(given, jnp.floating) and wanted.itemsize < given.itemsize
    return x.round(wanted, 1, x.is_whole) if is_narrower else x


def _maxima(eqn, x, start=None):
    def apply(array):
        if start is None:
            return _apply(eqn, array)
        window = [eqn.params[key] for key in ("window_dimensions", "window_strides", "padding")]
        with jax.enable_x64(True):
            return np.asarray(lax.reduce_window(array, start.low.item(), lax.max, *window))

    is_open = apply(np.where(x.is_open, np.inf, 0)) == np.inf
    maxima = Bounds.between(apply(x.low), apply(x.high), is_open)
    return [maxima] if eqn.primitive.multiple_results else maxima


def _pool_gradient(eqn, cotangent, x):
    """Anything goes wherever rounding could choose another maximum."""
    geometry = [eqn.params[key] for key in ("window_dimensions", "window_strides", "padding")]
    window, strides, padding = geometry
    places = np.pad(np.arange(x.low.size).reshape(x.low.shape), padding, constant_values=-1)
    places = np.lib.stride_tricks.sliding_window_view(places, window)
    places = places[tuple(slice(None, None, step) for step in strides)]
    places = places.reshape(-1, math.prod(window))
    low, high = (np.append(end, -np.inf)[places] for end in (x.low, x.high))
    is_rival = high >= np.fmax.reduce(low, 1, keepdims=True)
    is_special = ~np.append(x.is_finite, True)[places]
    is_inexact = ~np.append(x.is_exact, True)[places]
    is_unsure = (is_rival & is_inexact).any(1) & (is_rival.sum(1) > 1)
    is_unsure |= is_special.any(1) & is_inexact.any(1)
    is_open = np.isin(np.arange(x.low.size), places[is_unsure]).reshape(x.low.shape)
    fields = cotangent.low, cotangent.high, cotangent.size, cotangent.is_open
    low, high, size, reached = (_apply(eqn, field, x.low) for field in fields)
    total = Bounds.between(low, high, is_open | (reached > 0), size)
    return total.round(_dtype(eqn), math.prod(window))


_MOVES = (*(_IN_NUMPY.keys() - {"reduce_sum"}), "slice", "pad", "gather", "split", "stack", "tile")
_ORDERS = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}
_CHOICES = {"max": np.maximum, "min": np.minimum, "and": np.minimum, "or": np.maximum}
_FUNCTIONS = {
    "exp": (np.exp, 0, np.inf),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 0, 1),
    "sqrt": (np.sqrt, 0, np.inf),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0, np.inf),
    "log1p": (np.log1p, -np.inf, np.inf),
}
_NEAR_ONE = {
    "log": (np.log, -np.inf, np.inf),
    "tanh": (np.tanh, -1, 1),
    "erf": (np.vectorize(math.erf, [float]), -1, 1),
    "erfc": (np.vectorize(math.erfc, [float]), 0, 2),
}
RULES = {
    **dict.fromkeys((*_MOVES, "unstack"), _move),
    **dict.fromkeys(("copy", "stop_gradient", "reduce_precision"), lambda eqn, x: x),
    **dict.fromkeys(("reduce_sum", "reduce_window_sum", "scatter-add"), _sum),
    **dict.fromkeys(("reduce_max", "reduce_window_max", "reduce_window"), _maxima),
    **dict.fromkeys(("conv_general_dilated", "dot_general"), _products),
    **dict.fromkeys(("add", "add_any"), functools.partial(_add, np.add)),
    **{name: functools.partial(_compare, order) for name, order in _ORDERS.items()},
    **{name: lambda eqn, *x, f=f: Bounds.of_corners(f, *x) for name, f in _CHOICES.items()},
    **{name: functools.partial(_function, *entry) for name, entry in _FUNCTIONS.items()},
    **{name: functools.partial(_function, *e, near_one=True) for name, e in _NEAR_ONE.items()},
    "optimization_barrier": lambda eqn, *operands: operands,
    "custom_jvp_call": _gaussian,
    "sub": functools.partial(_add, np.subtract),
    "neg": lambda eqn, x: Bounds(-x.high, -x.low, x.size),
    "abs": lambda eqn, x: _magnitude(x),
    "mul": _multiply,
    "div": _divide,
    "integer_pow": _power,
    "square": functools.partial(_power, exponent=2),
    "one_minus_square": lambda eqn, x: _add(
        np.subtract, eqn, Bounds.exactly(1, CONSTANT), _power(eqn, x, 2)
    ),
    "eq": _equal,
    "ne": lambda eqn, a, b: _negate(eqn, _equal(eqn, a, b)),
    "not": _negate,
    "select_n": _select,
    "convert_element_type": _convert,
    "select_and_scatter_add": _pool_gradient,
}
