"""The generators of random graphs: one for each family of patterns, with its near misses.

A generator takes a `Draft` and an image of four axes in the draft's layout, and returns another. To
add a family, write one and put it in `FAMILIES`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.hard_swish),
    *(jax.nn.sigmoid, jax.nn.sigmoid, jax.nn.sigmoid, jax.nn.silu, jax.nn.gelu),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2,
    lambda x: 1 / (1 + jnp.exp(-x)),
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.maximum(x, 0.1 * x),
    lambda x: jnp.where(x > 0, x, 0),
    lambda x: jnp.clip(x, -0.5, 1),
    lambda x: x * jnp.clip(x + 3, 0, 6) / 6,
    lambda x: x + lax.stop_gradient(jax.nn.relu(x) - x),
]
NEAR_ACTIVATIONS = [
    *(jnp.tanh, jax.nn.hard_sigmoid, jnp.abs),
    lambda x: x * jax.nn.relu(x),
    lambda x: x * (x > 0),
    lambda x: (x + jnp.abs(x)) / 2,
    lambda x: jnp.where(x > 0.25, x, 0),
    lambda x: jnp.where(x > 50, 0, jax.nn.relu(x)),
    lambda x: x * jax.nn.sigmoid(1.001 * x),
    lambda x: x * jax.nn.sigmoid(jnp.clip(x, -20, 20)),
    lambda x: x * jnp.clip(x + 3, 0, 6) * 0.1667,
]
GUARDS = [
    lambda y: y + 1e-8,
    lambda y: y + 1e-6,
    lambda y: jnp.maximum(y, 1e-12),
    lambda y: jnp.clip(y, 1e-7, 1 - 1e-7),
    lambda y: jnp.minimum(y, 60),
    lambda y: y * 1.0002,
]
# These turn a rounding error in the wrong place into a wrong answer.
READERS = [
    *(jnp.log, jnp.sqrt),
    lambda y: jnp.sqrt(y + 1e-8),
    lambda y: jnp.log(1 - y),
    lambda y: 1 / y,
    lambda y: y > 0,
    lambda y: y == 8,
    lambda y: y.astype(jnp.int32),
    lambda y: y * jnp.ones((), jnp.bfloat16),  # whose dtype depends on whether `y` is weak
]


def convolve(g, x, w, kernel, *geometry, **options):
    specs = [(g.layout, "NC"), (kernel, "OI"), (g.layout, "NC")]
    numbers = lax.ConvDimensionNumbers(*[tuple(map(s.index, f"{a}HW")) for s, a in specs])
    return lax.conv_general_dilated(x, w, *geometry, dimension_numbers=numbers, **options)


def convolution(g, x):
    channels, kernel = x.shape[g.c], g.pick("HWIO", "OIHW", "IOWH")
    groups = g.pick(1, 1, channels, 2 - channels % 2)
    sizes = {"H": g.pick(1, 2, 3), "W": g.pick(1, 3), "I": channels // groups}
    sizes["O"] = groups * g.pick(1, 2) if groups > 1 else g.pick(1, 4, channels)
    if max(sizes["I"], sizes["O"] // groups) > 4:  # `wide_convolution` is the one for Winograd
        sizes["W"] = 1
    w = g.weight(*[sizes[letter] for letter in kernel], like=x, scale=(3 * sizes["I"]) ** -0.5)
    plain = (1, 1), (1, 1), (1, 1)
    stride, spread, gaps = g.pick(plain, [g.pick((1, 1), (2, 1), (2, 2)) for _ in "..."])
    reach = [(sizes[letter] - 1) * gap for letter, gap in zip("HW", gaps, strict=True)]
    padding = [(n // 2, n - n // 2) for n in reach]
    return convolve(g, x, w, kernel, stride, padding, spread, gaps, feature_group_count=groups)


def dense(g, x):
    axis = g.pick(g.c, g.c, g.w)
    w = g.weight(x.shape[axis], 4, like=x, scale=0.5)
    if g.chance(0.5):
        return jnp.moveaxis(jnp.tensordot(w, x, (0, axis)), 0, axis)
    return jnp.moveaxis(jnp.tensordot(x, w, (axis, 0)), -1, axis)


def projection(g, x):
    """A product whose weights have three or four axes, and a bias along any of the result's."""
    kept, rows, own = g.pick(("abc", "ab", "xy"), ("abcd", "ab", "xy"), ("abcd", "bd", "xy"))
    x, summed = x if kept == "abcd" else x.sum(0), [n for n in kept if n not in rows]
    sizes = dict(zip(kept, x.shape, strict=True)) | {letter: g.pick(1, 3, 4) for letter in own}
    kernel, result = ("".join(g.rng.permutation([*a, *own])) for a in (summed, rows))
    operands = [(kept, x), (kernel, g.weight(*map(sizes.get, kernel), like=x, scale=0.4))]
    (left, a), (right, b) = operands[:: g.pick(1, -1)]
    y = jnp.einsum(f"{left},{right}->{result}", a, b)
    varying = g.pick(own, own, own[:1], result)
    return y + g.weight(*[sizes[n] if n in varying else 1 for n in result], like=x)


def arithmetic(g, x):
    """A bias or a scale, or the same along another axis."""
    axes = g.pick([g.c], [g.c], [g.c], [], [g.w], [g.n, g.c], range(4))
    other = g.weight(*[n if axis in axes else 1 for axis, n in enumerate(x.shape)], like=x)
    other = jnp.broadcast_to(other, x.shape) if g.chance(0.3) else other
    return g.pick(
        *(lambda: x + other, lambda: other + x, lambda: x - other, lambda: other - x),
        *(lambda: other * x, lambda: x / other, lambda: other / (2 + x**2)),
        lambda: x / g.parameter(g.pick(0, 0.5, np.inf), like=x),
    )()


def residual(g, x):
    alike = [value for value in g.values if (value.shape, value.dtype) == (x.shape, x.dtype)]
    other = g.pick(x, *alike, *alike)
    return g.pick(jnp.add, jnp.add, jnp.subtract, jnp.multiply)(*g.pick((x, other), (other, x)))


def activation(g, x):
    y = g.pick(*ACTIVATIONS, *ACTIVATIONS, *NEAR_ACTIVATIONS)(x)
    return g.pick(*GUARDS)(y) if g.chance(0.35) else y


def layer(g, x):
    y = g.run(g.pick(convolution, convolution, dense), x)
    for ending, probability in (arithmetic, 0.5), (arithmetic, 0.3), (residual, 0.3):
        y = g.run(ending, y) if g.chance(probability) else y
    return g.run(activation, y) if g.chance(0.8) else y


def saturated(g, x):
    """A layer that reaches far into its activation's tails, where only a guard is left."""
    y = g.run(g.pick(convolution, dense), x * g.pick(8, 32))
    return g.pick(*GUARDS)(g.pick(jax.nn.sigmoid, g.pick(*ACTIVATIONS))(y))


def wide_convolution(g, x):
    """A layer that is large enough for Winograd's algorithm, read at once. It is a side branch."""
    image = g.values[0]
    wanted = dict(zip((g.n, g.h, g.w, g.c), (1, 20, 20, 16), strict=True))
    wide = jnp.tile(image, [-(-wanted[axis] // size) for axis, size in enumerate(image.shape)])
    wide = wide[tuple(slice(wanted[axis]) for axis in range(4))]
    w = g.weight(3, 3, 16, 16, like=wide, scale=0.1)
    precision = g.pick(None, None, "highest")
    y = convolve(g, g.pick(wide, wide * wide), w, "HWIO", (1, 1), "SAME", precision=precision)
    g.outputs.append(g.pick(jax.nn.relu, lambda y: y, *READERS[:3], READERS[5])(y))
    return x


def separable(g, x):
    """A depthwise layer between two pointwise ones, which may run as a chain."""
    y, channels = x, x.shape[g.c]
    for window, inputs, filters in (1, channels, 16), (3, 1, 16), (1, 16, channels):
        w = g.weight(window, window, inputs, filters, like=x, scale=0.4)
        y = convolve(g, y, w, "HWIO", (1, 1), "SAME", feature_group_count=y.shape[g.c] // inputs)
        y = g.run(activation, y) if g.chance(0.5) else y
    return y + x if g.chance(0.5) else y


def pool(g, x):
    window = list(g.per_axis(g.pick(1, 2, 3, 5), g.pick(2, 3), 1))
    window[g.pick(g.c, g.n)] = 2 if g.chance(0.1) else 1
    geometry = tuple(window), g.per_axis(g.pick(1, 2), g.pick(1, 2), 1), "SAME"
    if g.chance(0.4):
        start = np.array(g.pick(-np.inf, -np.inf, -np.inf, 0), x.dtype)
        return lax.reduce_window(x, start, lax.max, *geometry)
    zero = np.zeros((), x.dtype)
    total = lax.reduce_window(x, zero, lax.add, *geometry)
    counts = lax.reduce_window(jnp.ones_like(x), zero, lax.add, *geometry)
    area = int(np.prod(window))
    return total if g.chance(0.4) else total / g.pick(area, area, counts, counts + 1e-3, 2)


def pad(g, x):
    widths = g.per_axis(g.pick((1, 1), (0, 2)), g.pick((0, 0), (2, 1)), (0, 0))
    mode = g.pick("constant", "constant", "reflect", "symmetric", "edge", "wrap")
    options = {"constant_values": g.pick(0, 0, 1.5, 1e-8)} if mode == "constant" else {}
    y = jnp.pad(x, widths, mode, **options)
    return g.run(g.pick(convolution, pool), y) if g.chance(0.5) else y


def shifting_pad(g, x):
    """Zero padding before a convolution that also shifts, crops or spreads some axis."""
    widths = [(0, 0, 0), *g.per_axis((1, 1, 0), g.pick((1, 1, 0), (2, -1, 0)), (0, 0, 0))]
    widths[g.pick(0, 0, 1 + g.n, 1 + g.c, 1 + g.h)] = g.pick((1, -1, 0), (-1, 1, 0), (0, 0, 1))
    y = lax.pad(x[None], np.zeros((), x.dtype), widths).squeeze(0)
    w = g.weight(3, 1, y.shape[g.c], 4, like=x, scale=0.3)
    return convolve(
        g, y, w, "HWIO", (1, 1), g.pick("SAME", "VALID" if y.shape[g.h] > 2 else "SAME")
    )


def resize(g, x):
    sizes = g.per_axis(g.pick(2, 4, 7), g.pick(3, 4, 8), 0)
    shape = [new or old for new, old in zip(sizes, x.shape, strict=True)]
    places = np.repeat(np.arange(x.shape[g.w]), 2)
    places[-1] = g.pick(0, places[-1])
    return g.pick(
        *(lambda m=m: jax.image.resize(x, shape, m) for m in ("nearest", "bilinear", "bicubic")),
        lambda: jnp.repeat(x, 2, g.pick(g.h, g.h, g.c)),
        lambda: jnp.take(x, places, g.w, mode="clip"),
    )()


def concatenation(g, x):
    axis, y = g.pick(g.c, g.c, g.w, g.n), g.run(layer, x)
    others = (*g.values, g.run(layer, x), y)
    fits = [v for v in others if (np.delete(v.shape, axis) == np.delete(y.shape, axis)).all()]
    return jnp.concatenate([g.pick(*fits).astype(y.dtype), y], axis)


def normalization(g, x):
    """Batch norm in training, or statistics over other axes."""
    x, batch = g.run(convolution, x), (g.n, g.h, g.w)
    axes, epsilon = g.pick(batch, batch, batch, (g.c,), (g.h, g.w)), g.pick(1, 1e-3)
    centred = x - x.mean(g.pick(axes, axes, axes, batch), keepdims=True)
    variance = (centred * centred).mean(axes, keepdims=True)
    y = centred * g.pick(lax.rsqrt(variance + epsilon), 1 / (jnp.sqrt(variance) + epsilon))
    for ending in arithmetic, residual, activation:
        y = g.run(ending, y) if g.chance(0.5) else y
    return y


def attention(g, x):
    """Among the places along one axis, with any steps on the scores and on the weights."""
    q, k, v = (g.pick(x, g.run(arithmetic, x), jnp.flip(x, g.pick(0, 1, 2, 3))) for _ in "qkv")
    batch, heads, tokens, _ = g.rng.permutation(list("abcd"))
    keys, order = (
        "abcd".replace(tokens, "s"),
        "".join(g.rng.permutation([batch, heads, tokens, "s"])),
    )
    order = g.pick(order, batch + heads + tokens + "s")
    scores = jnp.einsum(f"abcd,{keys}->{order}", g.pick(q, q * 0.5), k)
    for _ in range(g.pick(0, 1, 2, 3)):
        scores = _on_scores(g, scores, order.index(tokens), order.index("s"))
    axis = g.pick(*[order.index("s")] * 8, order.index(tokens), order.index(heads))
    weights = g.pick(jax.nn.softmax, jax.nn.softmax, _softmax_by_hand)(scores, axis)
    if g.chance(0.15):
        weights = jax.nn.softmax(scores, axis, where=_table(g, scores, "mask") > 0)
    weights = g.pick(*GUARDS)(weights) if g.chance(0.1) else weights
    g.outputs += [g.pick(scores, weights)] if g.chance(0.05) else []
    return jnp.einsum(f"{order},{keys}->abcd", weights, v)


def _softmax_by_hand(x, axis):
    powers = jnp.exp(x - lax.stop_gradient(x.max(axis, keepdims=True)))
    return powers / powers.sum(axis, keepdims=True)


def _table(g, scores, kind=None):
    return g.weight(*[g.pick(1, size, size) for size in scores.shape], like=scores, kind=kind)


def _on_scores(g, scores, queries, keys):
    fill = g.pick(-np.inf, -1e9, -1e9, -3.0, float(jnp.finfo(scores.dtype).min))
    query, key = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (queries, keys))
    order = g.pick(jnp.greater_equal, jnp.greater_equal, jnp.greater, jnp.less_equal)
    return g.pick(
        lambda: scores * g.pick(0.3, -0.5),
        lambda: scores / 3,
        lambda: scores + _table(g, scores),
        lambda: _table(g, scores) - scores,
        # Its gradient would be zero times a NaN in a masked key, which the kernels do not read.
        lambda: scores * lax.stop_gradient(_table(g, scores)),
        lambda: jnp.where(_table(g, scores, "mask") > 0, scores, fill),
        lambda: jnp.where(order(query + g.pick(0, 0, 1), key), scores, fill),
        lambda: jnp.where(order(key, query), fill, scores),
        lambda: g.pick(jnp.tanh, *GUARDS)(scores),
    )()


def _widen(g, x, filters=8):
    """A 1x1 layer with enough channels for the layers that need whole vectors."""
    w = g.weight(1, 1, x.shape[g.c], filters, like=x, scale=0.4)
    return convolve(g, x, w, "HWIO", g.pick((1, 1), (1, 1), (1, 1), (2, 1)), "VALID")


def given_statistics(g, x):
    """Batch norm at inference, in its usual spellings, or other arithmetic."""
    shape = [size if axis == g.c else 1 for axis, size in enumerate(x.shape)]
    mean, gamma, beta = (g.weight(*shape, like=x) for _ in range(3))
    variance = g.weight(*shape, like=x, kind="positive") + g.pick(1e-3, 1e-3, 1, 0)
    y = g.pick(
        lambda: (x - mean) * (lax.rsqrt(variance) * gamma) + beta,
        lambda: (x - mean) / jnp.sqrt(variance) * gamma + beta,
        lambda: x * gamma + beta,
        lambda: g.run(arithmetic, g.run(arithmetic, x)),
        lambda: x,
    )()
    y = y + x if g.chance(0.2) else y
    return g.run(activation, y) if g.chance(0.7) else y


def rescaled(g, x):
    y = g.run(given_statistics, _widen(g, x))
    y = g.run(given_statistics, y) if g.chance(0.3) else y
    return _widen(g, g.run(convolution, y) if g.chance(0.3) else y, 4)


def excited(g, x):
    """Squeeze-and-excite, or a mean over other axes."""
    y = g.run(activation, _widen(g, x))
    axes = g.pick(*[(g.h, g.w)] * 4, (g.h,), (g.n, g.h, g.w))
    means = g.pick(y.mean(axes, keepdims=True), y.sum(axes, keepdims=True) / g.pick(3, 0.5))
    gate = g.pick(jax.nn.sigmoid, jax.nn.hard_sigmoid, lambda z: z)(_widen(g, means))
    return _widen(g, g.pick(y * gate, gate * y, y + gate, y * gate + y), 4)


def growing(g, x):
    """A DenseNet's block, whose earlier concatenations may have other users."""
    parts, is_nested = [_widen(g, x)], g.chance(0.5)
    joined, order = parts[0], g.pick(1, 1, 1, -1)
    for _ in range(g.pick(2, 3)):
        y = g.run(given_statistics, joined)
        w = g.weight(g.pick(1, 1, 3), 1, y.shape[g.c], g.pick(3, 8), like=y, scale=0.3)
        parts.append(convolve(g, y, w, "HWIO", (1, 1), "SAME"))
        joined = jnp.concatenate(([joined, parts[-1]] if is_nested else parts)[::order], g.c)
        g.outputs += [g.pick(joined, y, parts[-1])] if g.chance(0.1) else []
    return _widen(g, g.run(given_statistics, joined), 4)


def standardized(g, x):
    """Layer, RMS, group or instance norm, or something a little different."""
    y = _widen(g, x) if g.chance(0.5) else x
    axes = g.pick((g.c,), (g.c,), (g.h, g.w), (g.h, g.w, g.c), (3,), (2, 3))
    split = y.reshape(len(y), 2, -1) if g.c == 1 and y.shape[1] % 2 == 0 and g.chance(0.4) else y
    axes = axes if split is y else (2,)
    centred = split - split.mean(g.pick(axes, axes, axes, (0,)), keepdims=True)
    centred = centred if g.chance(0.7) else split
    variance = jnp.square(centred).mean(axes, keepdims=True)
    normal = g.pick(
        lambda: centred * lax.rsqrt(variance + 0.1),
        lambda: centred / jnp.sqrt(variance + 1),
        lambda: centred / (jnp.sqrt(variance + 0.1) + 0.1),
    )().reshape(y.shape)
    g.outputs += [variance] if g.chance(0.1) else []
    for _ in range(g.pick(0, 1, 2)):
        normal = g.run(arithmetic, normal)
    return g.run(activation, normal) if g.chance(0.4) else normal


def batched_product(g, x):
    spelling = g.pick("abcd,abce->abde", "abcd,aecd->abe", "abcd,abed->aebc", "abcd,abef->cdef")
    y = jnp.einsum(spelling, x, jnp.tanh(x)) / 4
    return y if y.ndim == 4 else y[..., None]


def volume(g, x):
    """A 3-D layer, whose depth is the image's batch."""
    planes = x.transpose(g.n, g.h, g.w, g.c)[None]
    w = g.weight(g.pick(1, 2, 3), 3, g.pick(1, 3), x.shape[g.c], 4, like=x, scale=0.2)
    y = lax.conv_general_dilated(
        planes, w, (1, g.pick(1, 2), 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
    )
    y = g.pick(jax.nn.relu, lambda z: z + 1)(y)
    if g.chance(0.4):
        y = lax.reduce_window(y, 0.0, lax.add, (1, 2, 2, 2, 1), (1,) * 5, "SAME")
    return y[0].transpose(["NHWC".index(letter) for letter in g.layout])


def shuffle(g, x):
    return g.pick(
        lambda: x.swapaxes(g.w, g.c),
        lambda: lax.reshape(x, x.shape, (0, 2, 1, 3)),
        lambda: jnp.tanh(x.reshape(x.shape[0], -1, x.shape[3])).reshape(x.shape),
        lambda: jnp.flip(x, g.w)[:, ::2],
        lambda: jnp.array_split(x, min(2, x.shape[g.c]), g.c)[0],
    )()


def other_type(g, x):
    """A layer on half precision, or on a weakly typed mask."""
    if g.chance(0.5):
        return g.run(g.pick(pool, pad, resize), jnp.where(x > 0, 1.0, 0.0))
    half = g.run(g.pick(convolution, dense, pool), x.astype(g.pick(jnp.bfloat16, jnp.float16)))
    g.outputs.append(half)
    return half.astype(jnp.float32)


def nested(g, x):
    def body(x):
        y = g.run(layer, x)
        inside, g.outputs = g.outputs, []
        return y, inside

    outside, g.outputs = g.outputs, []
    y, inside = g.pick(jax.jit, jax.checkpoint)(body)(x)
    g.outputs = outside + inside
    return y


# How often each is drawn.
FAMILIES = {
    layer: 8,
    pool: 3,
    **dict.fromkeys((attention, projection, rescaled, excited, growing), 2),
    **dict.fromkeys((standardized, batched_product, volume), 2),
    **dict.fromkeys((pad, shifting_pad, resize, other_type, saturated, wide_convolution), 2),
    **dict.fromkeys((separable, concatenation, normalization, shuffle, nested), 1),
}


def random_graph(g, x, families):
    """One to three families in a row, on an NHWC image. Returns a list of arrays."""
    g.values.append(x.transpose(["NHWC".index(letter) for letter in g.layout]))
    choices = [family for family in families for _ in range(FAMILIES[family])]
    for _ in range(g.pick(1, 2, 2, 3)):
        x = g.values[-1] if g.chance(0.85) else g.pick(*g.values)
        g.values.append(g.run(g.pick(*choices), x))
    last = g.values[-1]
    return [*g.outputs, g.pick(*READERS)(last), *g.pick([], [last], [last, g.pick(*g.values)])]
