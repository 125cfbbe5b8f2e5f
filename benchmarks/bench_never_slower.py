"""`accelerate` against plain `jax.jit`, on varied programs where it might not pay.

Times are the least of many calls, since some of them differ by a microsecond.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl
from benchmarks.harness import (
    jitted,
    milliseconds,
    race,
    race_for_best,
    random,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table, note

Function = Callable[..., Any]
Shape = tuple[int, ...]

_SECONDS = 0.25  # of timing, for each program
_TOLERANCE = 1e-3  # of the largest value
_BFLOAT16_TOLERANCE = 5e-2
_NHWC, _NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
_BORDER = (0, 0), (1, 1), (1, 1), (0, 0)
_MEMBERS = 4  # of an ensemble


class Program(NamedTuple):
    """`around(function)` is compared with `around(accelerate(function))`, on random arguments."""

    name: str
    function: Function
    shapes: Sequence[Shape]
    around: Callable[[Function], Function] = lambda function: function


@functools.cache
def weights(*shape: int) -> np.ndarray:
    return random(shape, seed=1) / np.float32(np.sqrt(np.prod(shape) / max(shape[0], shape[-1])))


def conv(x: Any, w: Any, stride: int = 1, groups: int = 1, axes: Any = _NHWC) -> jax.Array:
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, axes, groups)


def max_pool(x: Any, window: Shape, stride: Shape | None = None) -> jax.Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, window, stride or window, "SAME")


def mean_pool(x: Any, window: Shape, stride: Shape | None = None) -> jax.Array:
    return lax.reduce_window(x, 0.0, lax.add, window, stride or window, "SAME") / np.prod(window)


def cnn(x: Any, first: Any, second: Any, head: Any) -> jax.Array:
    x = max_pool(jax.nn.relu(conv(x, first)), (1, 2, 2, 1))
    return jax.nn.relu(conv(x, second)).mean((1, 2)) @ head


def cnn_shapes(channels: int, width: int) -> list[Shape]:
    return [(3, 3, channels, width), (3, 3, width, 2 * width), (2 * width, 10)]


def closed_cnn(channels: int, width: int) -> Function:
    return lambda x: cnn(x, *(weights(*shape) for shape in cnn_shapes(channels, width)))


def mlp(x: Any, *sizes: int) -> jax.Array:
    for size in sizes:
        x = jax.nn.relu(x @ weights(x.shape[-1], size) + weights(size))
    return x


def batch_norm(x: Any) -> jax.Array:
    return jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5))


def repeated(step: Function, steps: int) -> Function:
    return lambda x, *rest: lax.fori_loop(0, steps, lambda _, x: step(x, *rest), x)


def gradient(function: Function) -> Function:
    def loss(*args: Any) -> jax.Array:
        return jnp.sum(function(*args) ** 2)

    return lambda *args: jax.grad(loss, range(len(args)))(*args)


def tiny() -> Iterator[Program]:
    yield Program("3x3 by a vector", lambda v: weights(3, 3) @ v, [(3,)])
    yield Program("MLP 4-16-2", lambda x: mlp(x, 16, 2), [(1, 4)])
    yield Program("MLP 32-64-64, 16 rows", lambda x: mlp(x, 64, 64), [(16, 32)])
    yield Program("conv of 4x4x2", lambda x: conv(x, weights(3, 3, 2, 2)), [(1, 4, 4, 2)])
    yield Program("pool of 4x4x1", lambda x: max_pool(x, (1, 2, 2, 1)), [(1, 4, 4, 1)])
    yield Program("pad of 4x4x2", lambda x: jnp.pad(x, _BORDER, "edge"), [(1, 4, 4, 2)])
    yield Program("CNN on 16x16x8", closed_cnn(8, 8), [(1, 16, 16, 8)])
    yield Program("CNN on 32x32x3", closed_cnn(3, 16), [(1, 32, 32, 3)])


def loops() -> Iterator[Program]:
    def rnn(xs: Any, w: Any = None) -> Any:
        w = weights(xs.shape[-1], xs.shape[-1]) if w is None else w / xs.shape[-1]
        return lax.scan(lambda h, x: (jnp.tanh(h @ w / 2 + x), None), xs[0], xs)[0]

    def lstm(xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            w = weights(2 * x.shape[-1], 4 * x.shape[-1]) / 2
            i, f, g, o = jnp.split(jnp.concatenate([state[0], x], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        return lax.scan(step, (xs[0], xs[0]), xs)[0][0]

    def heat(u: Any, mode: str) -> Any:
        p = jnp.pad(u, 1, mode)
        return (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4

    def diffuse(x: Any) -> Any:
        return x + conv(x, weights(3, 3, x.shape[-1], x.shape[-1])) / 1000

    yield Program("Euler steps", repeated(lambda v: v + weights(3, 3) @ v / 1e4, 5000), [(3,)])
    for rows, units in (1, 64), (4, 16), (8, 256), (1, 1024), (64, 64):
        shape = (16384 // units, rows, units)
        yield Program(f"RNN, {rows} by {units}", rnn, [shape])
    yield Program("RNN, weights as arguments", rnn, [(100, 4, 256), (256, 256)])
    yield Program("RNN's gradient", rnn, [(100, 8, 128)], gradient)
    yield Program("LSTM, 1 by 32", lstm, [(500, 1, 32)])
    yield Program("LSTM, 16 by 128", lstm, [(50, 16, 128)])
    for side, mode in (8, "edge"), (64, "wrap"), (512, "edge"):
        step = functools.partial(heat, mode=mode)
        yield Program(
            f"stencil, {mode}, {side}x{side}", repeated(step, 4096 // side), [(side,) * 2]
        )
    yield Program("conv of 4x4x1", repeated(diffuse, 1000), [(1, 4, 4, 1)])
    yield Program("conv of 16x16x8", repeated(diffuse, 20), [(1, 16, 16, 8)])
    yield Program("conv's gradient", repeated(diffuse, 4), [(1, 16, 16, 8)], gradient)
    yield Program("pool of 16", repeated(lambda x: mean_pool(x, (3,), (1,)), 1000), [(16,)])


def products() -> Iterator[Program]:
    def out_in(x: Any, w: Any) -> Any:
        return jnp.einsum("...c,dc->...d", x, w)

    for rows in 1, 2, 8:
        x, w = (1, rows, 1024), (1024, 2048)
        yield Program(f"{rows} by [in, out]", lambda x: x @ weights(1024, 2048), [x])
        yield Program(f"{rows} by [out, in]", lambda x: out_in(x, weights(2048, 1024)), [x])
        yield Program(f"{rows} by an argument [in, out]", jnp.matmul, [x, w])
        yield Program(f"{rows} by an argument [out, in]", out_in, [x, w[::-1]])
    yield Program("4 by an argument's transpose", lambda x, w: x @ w.T, [(4, 1024), (2048, 1024)])
    yield Program("1 by a scaled argument", lambda x, w: x @ (2 * w).T, [(1, 1024), (1024, 1024)])
    yield Program("gradient, 1 row", jnp.matmul, [(1024, 1024), (1024,)], gradient)
    yield Program("an argument by a vector", jnp.matmul, [(2048, 1024), (1024,)])
    yield Program("a 4-row matrix by an argument", jnp.matmul, [(4, 4096), (4096, 500)])
    yield Program("24 by an argument [out, in]", out_in, [(24, 1024), (1024, 1024)])
    yield Program("256 by an argument [in, out]", jnp.matmul, [(2, 128, 512), (512, 512)])
    yield Program("256 by an argument [out, in]", out_in, [(2, 128, 512), (512, 512)])
    yield Program("16 by a small argument", jnp.matmul, [(2, 8, 128), (128, 128)])
    yield Program("weights by columns", lambda x: weights(32, 64) @ x, [(64, 8192)])
    yield Program("rows by ones", lambda x: x @ jnp.ones((1024, 4)), [(1024, 1024)])
    yield Program("rows by one column", lambda x: x @ weights(512, 1), [(2048, 512)])
    yield Program("colours", lambda x: x @ weights(3, 3), [(256, 256, 3)])
    yield Program(
        "colours, in planes", lambda x: jnp.tensordot(weights(3, 3), x, 1), [(3, 256, 256)]
    )
    yield Program("MLP, 2048 rows", lambda x: mlp(x, 256, 10), [(2048, 128)])
    yield Program("gradient, 4 rows", jnp.matmul, [(1, 4, 1024), (1024, 1024)], gradient)
    yield Program("gradient, 256 rows", out_in, [(4, 64, 256), (512, 256)], gradient)
    yield Program(
        "bfloat16, 128 rows",
        lambda x: x.astype(jnp.bfloat16) @ weights(512, 512).astype(jnp.bfloat16),
        [(128, 512)],
    )


def mapped() -> Iterator[Program]:
    def over_weights(function: Function) -> Function:
        return lambda x, *stacks: jax.vmap(lambda *each: function(x, *each))(*stacks)

    def over_jit(function: Function) -> Function:
        return over_weights(jax.jit(function))

    def over_rows(function: Function) -> Function:
        return jax.vmap(function, (0, None))

    stacks = [(_MEMBERS, *shape) for shape in cnn_shapes(3, 16)]
    image, row = (2, 32, 32, 3), (1, 2, 512)
    yield Program("CNNs", cnn, [image, *stacks], over_weights)
    yield Program("CNNs, vmap inside", over_weights(cnn), [image, *stacks])
    yield Program("dense layers", jnp.matmul, [row, (8, 512, 1024)], over_weights)
    yield Program("dense layers, in jit", jnp.matmul, [row, (8, 512, 1024)], over_jit)
    yield Program("tiny dense layers", jnp.matmul, [(1, 4, 8), (1000, 8, 8)], over_weights)
    yield Program("tiny convs", conv, [(1, 6, 6, 2), (500, 3, 3, 2, 2)], over_weights)
    yield Program("MLP over 512 vectors", lambda x: mlp(x, 64, 64), [(512, 32)], jax.vmap)
    yield Program(
        "an argument by 64 vectors", lambda v, w: w @ v, [(64, 1024), (1024,) * 2], over_rows
    )
    yield Program("CNN over 64 images", closed_cnn(1, 8), [(64, 1, 8, 8, 1)], jax.vmap)


def convolutions() -> Iterator[Program]:
    def filter_with(taps: int) -> Function:
        return lambda x: jnp.convolve(x, weights(taps), "valid")

    def filter_bank(filters: int, taps: int, stride: int) -> Function:
        return lambda x: lax.conv(x, weights(filters, 1, taps), (stride,), "VALID")

    def patches(size: int, stride: int, axes: Any = _NCHW) -> Function:
        steps = (size, size), (stride, stride)
        return lambda x: lax.conv_general_dilated_patches(x, *steps, "SAME", None, None, axes)

    def planar(*shape: int, groups: int = 1) -> Function:
        return lambda x: conv(x, weights(*shape), 1, groups, _NCHW)

    def depthwise(x: Any, w: Any) -> Any:
        return conv(x, w, groups=x.shape[-1])

    yield Program("1-D, 5 taps", filter_with(5), [(100_000,)])
    yield Program("1-D, 1025 taps", filter_with(1025), [(8192,)])
    yield Program("1-D, two signals", lambda a, b: jnp.correlate(a, b, "full"), [(1000,)] * 2)
    yield Program("1-D, as long as its signal", jnp.correlate, [(100_000,)] * 2)
    yield Program("1-D, 16 signals", jax.vmap(filter_with(129)), [(16, 1024)])
    yield Program("1-D, decimating", filter_bank(1, 512, 4), [(1, 1, 16384)])
    yield Program("1-D, 4 filters", filter_bank(4, 400, 1), [(1, 1, 4096)])
    yield Program("1-D, 80 filters", filter_bank(80, 251, 1), [(1, 1, 2048)])
    yield Program("1-D, short-time transform", filter_bank(514, 512, 128), [(1, 1, 16384)])
    yield Program("1-D, gradient", jnp.convolve, [(4096,), (257,)], gradient)
    yield Program("15x15 blur", lambda x: conv(x, weights(15, 15, 1, 1)), [(1, 96, 96, 1)])
    yield Program("3x3 patches", patches(3, 1), [(1, 16, 48, 48)])
    yield Program("16x16 patches", patches(16, 16), [(1, 3, 96, 96)])
    yield Program("4x4 patches, NHWC", patches(4, 4, _NHWC), [(2, 96, 96, 3)])
    yield Program("gradient of patches", patches(3, 2), [(1, 8, 32, 32)], gradient)
    yield Program("NCHW 3x3", planar(32, 32, 3, 3), [(2, 32, 28, 28)])
    yield Program("NCHW 1x1", planar(64, 64, 1, 1), [(1, 64, 56, 56)])
    yield Program("NCHW depthwise", planar(32, 1, 3, 3, groups=32), [(1, 32, 28, 28)])
    yield Program(
        "NCHW, argument", lambda x, w: conv(x, w, axes=_NCHW), [(1, 256, 7, 7), (256, 256, 3, 3)]
    )
    yield Program("1x1 of one pixel, argument", conv, [(1, 1, 1, 512), (1, 1, 512, 256)])
    yield Program("3x3 of four pixels, argument", conv, [(1, 2, 2, 256), (3, 3, 256, 256)])
    yield Program("2048 small images", closed_cnn(1, 4), [(2048, 8, 8, 1)])
    yield Program("CNN's gradient", cnn, [(8, 16, 16, 3), *cnn_shapes(3, 16)], gradient)
    yield Program("CNN's gradient, inside", gradient(cnn), [(8, 16, 16, 3), *cnn_shapes(3, 16)])
    yield Program("depthwise gradient", depthwise, [(2, 16, 16, 16), (3, 3, 1, 16)], gradient)


def others() -> Iterator[Program]:
    def resize(method: str, *shape: int) -> Function:
        return lambda x: jax.image.resize(x, shape, method)

    def shift(u: Any) -> Any:
        return jnp.pad(u, ((0, 0), (1, 0), (0, 0)))[:, :-1] * 0.5 + u

    def join(x: Any) -> Any:
        return jnp.concatenate([conv(x, weights(1, 1, 3, 1)), x, x * x], -1)

    image, planes = [(2, 64, 64, 16)], [(2, 16, 64, 64)]
    yield Program("max pool", lambda x: max_pool(x, (1, 2, 2, 1)), image)
    yield Program("max pool, NCHW", lambda x: max_pool(x, (1, 1, 3, 3), (1, 1, 2, 2)), planes)
    yield Program("max pool of pairs of channels", lambda x: max_pool(x, (1, 1, 1, 2)), image)
    yield Program("max pool's gradient", lambda x: max_pool(x, (1, 2, 2, 1)), image, gradient)
    yield Program("global mean pool", lambda x: mean_pool(x, (1, 64, 64, 1)), image)
    yield Program("moving mean", lambda x: mean_pool(x, (50,), (1,)), [(20_000,)])
    yield Program("nearest resize", resize("nearest", 2, 128, 128, 16), image)
    yield Program("nearest shrinking", resize("nearest", 2, 16, 16, 16), image)
    yield Program("linear resize, NCHW", resize("linear", 2, 16, 96, 96), planes)
    yield Program("cubic shrinking", resize("cubic", 2, 8, 8, 16), image)
    yield Program("linear resize of rows", resize("linear", 4096, 32), [(4096, 16)])
    yield Program("repeat", lambda x: x.repeat(2, 1).repeat(2, 2), image)
    yield Program("repeat and sum", lambda x: x.repeat(4, 1).sum(2), image)
    yield Program("zero padding", lambda x: jnp.pad(x, _BORDER), image)
    yield Program("reflect padding", lambda x: jnp.pad(x, _BORDER, "reflect"), image)
    yield Program("wrapped rows", lambda x: jnp.pad(x, ((2, 2), (0, 0)), "wrap") * 2, [(256, 512)])
    yield Program("pad and shift", shift, [(8, 256, 128)])
    yield Program("batch norm", batch_norm, image)
    yield Program("batch norm of 3 channels", batch_norm, [(2, 128, 128, 3)])
    yield Program("batch norm's gradient", batch_norm, image, gradient)
    yield Program("concatenation of thin parts", join, [(1, 128, 128, 3)])


def attention() -> Iterator[Program]:
    attend = jax.nn.dot_product_attention

    def layer(x: Any, heads: int = 4) -> Any:
        width = x.shape[-1]
        into = (weights(width, heads, width // heads) * scale for scale in (0.1, 0.2, 1))
        mixed = attend(*(jnp.tensordot(x, w, 1) for w in into))
        return x + jnp.tensordot(mixed, weights(heads, width // heads, width), 2)

    for shape in (1, 4, 1, 8), (512, 4, 4, 8), (64, 49, 3, 32), (1, 197, 6, 64), (2, 40, 1, 512):
        yield Program(f"of {shape}", attend, [shape] * 3)
    for queries in 1, 4:
        yield Program(
            f"{queries} by 1000 keys", attend, [(1, queries, 8, 64), *[(1, 1000, 8, 64)] * 2]
        )
    yield Program("1024 by 4 keys", attend, [(1, 1024, 8, 32), *[(1, 4, 8, 32)] * 2])
    yield Program("with a bias", attend, [*[(4, 64, 4, 32)] * 3, (4, 4, 64, 64)])
    yield Program("gradient", attend, [(2, 64, 4, 32)] * 3, gradient)
    yield Program("gradient of 8 tokens", attend, [(16, 8, 2, 16)] * 3, gradient)
    yield Program("gradient, inside", gradient(attend), [(2, 64, 4, 32)] * 3)
    yield Program("with projections", layer, [(1, 128, 256)])
    yield Program("with small projections", layer, [(2, 8, 32)])


def norms() -> Iterator[Program]:
    def layer_norm(x: Any) -> Any:
        return jax.nn.standardize(x) * weights(x.shape[-1]) + weights(x.shape[-1])

    def group_norm(x: Any) -> Any:
        groups = jax.nn.standardize(x.reshape(*x.shape[:-1], 2, -1), (1, 2, 4))
        return jax.nn.silu(groups.reshape(x.shape))

    for shape in (1, 16), (8, 64), (4096, 3), (4096, 12), (197, 768), (1, 100000):
        yield Program(f"layer norm of {shape}", layer_norm, [shape])
        yield Program(f"softmax of {shape}", jax.nn.softmax, [shape])
    for shape in (64, 3), (3, 64, 64), (64, 4096):
        yield Program(f"softmax down {shape}", lambda x: jax.nn.softmax(x, 0), [shape])
    for shape in (1, 4, 4, 8), (256, 2, 2, 32), (2, 64, 64, 4), (2, 32, 32, 64):
        yield Program(f"group norm of {shape}", group_norm, [shape])
    yield Program("planar instance norm", lambda x: jax.nn.standardize(x, (2, 3)), [(2, 8, 32, 32)])
    yield Program("layer norm between loops", lambda x: jnp.sin(layer_norm(x * x)), [(256, 128)])
    yield Program("layer norm's gradient", layer_norm, [(64, 128)], gradient)
    yield Program("layer norm's gradient, inside", gradient(layer_norm), [(64, 128)])
    yield Program("log softmax's gradient", jax.nn.log_softmax, [(128, 10)], gradient)


def batched() -> Iterator[Program]:
    for count, rows, depth, columns in (
        (2, 4, 4, 4),
        (4096, 3, 3, 3),
        (64, 49, 32, 49),
        (4, 256, 256, 256),
        (8, 512, 64, 2),
        (8, 2, 512, 64),
    ):
        shapes = (count, rows, depth), (count, depth, columns)
        yield Program(f"{shapes[0]} by {shapes[1]}", jnp.matmul, shapes)
    yield Program("Gram matrices", lambda x: jnp.einsum("nhwc,nhwd->ncd", x, x), [(2, 32, 32, 64)])
    for shape, filters in ((1, 4, 4, 4, 2), 2), ((1, 24, 24, 24, 1), 1), ((1, 8, 16, 16, 16), 16):
        w, axes = weights(3, 3, 3, shape[-1], filters), ("NDHWC", "DHWIO", "NDHWC")
        layer = functools.partial(
            lax.conv_general_dilated,
            rhs=w,
            window_strides=(1, 1, 1),
            padding="SAME",
            dimension_numbers=axes,
        )
        yield Program(f"3-D convolution of {shape}", layer, [shape])


def blocks() -> Iterator[Program]:
    def pointwise(x: Any, filters: int) -> Any:
        return conv(x, weights(1, 1, x.shape[-1], filters))

    def rescale(x: Any) -> Any:
        return jax.nn.relu(x * weights(x.shape[-1]) + weights(x.shape[-1]))

    def excite(x: Any) -> Any:
        y = pointwise(x, 32)
        return pointwise(y * jax.nn.sigmoid(pointwise(y.mean((1, 2), keepdims=True), 32)), 16)

    def grow(x: Any) -> Any:
        for _ in range(4):
            x = jnp.concatenate([x, pointwise(rescale(x), 8)], -1)
        return x

    for shape in (1, 4, 4, 16), (4, 28, 28, 16):
        yield Program(f"squeeze-and-excite of {shape}", excite, [shape])
        yield Program(f"growing from {shape}", grow, [shape])
    yield Program("growing's gradient", grow, [(2, 16, 16, 16)], gradient)


def compare(name: str, program: Program, table: Table) -> float:
    """Reports a row, and returns how many times as fast `accelerate` is."""
    arrays = [jnp.asarray(random(shape, seed=seed)) for seed, shape in enumerate(program.shapes)]
    functions = {"xla": program.function, "ours": acl.accelerate(program.function)}
    compiled = {key: jax.jit(program.around(function)) for key, function in functions.items()}
    plain, ours = (function.lower(*arrays).as_text() for function in compiled.values())
    if plain.partition("\n")[2] == ours.partition("\n")[2]:  # the first line has the name
        table.row(name, 0, "", "", "the same program")
        return 1.0
    results = [jax.tree.leaves(function(*arrays)) for function in compiled.values()]
    for want, got in zip(*results, strict=True):
        tolerance = _BFLOAT16_TOLERANCE if want.dtype == jnp.bfloat16 else _TOLERANCE
        require_agreement(name, got, want, tolerance)
    times = race_for_best(
        {key: lambda f=f: jax.block_until_ready(f(*arrays)) for key, f in compiled.items()},
        _SECONDS,
    )
    calls = ours.count("custom_call @acl_")
    table.row(name, calls, *map(milliseconds, times.values()), ratio(times, "xla"))
    return times["xla"] / times["ours"]


def compare_ensembles() -> None:
    """An ensemble under `vmap`, against a loop over its members in PyTorch."""
    torch = torch_module()
    table = Table("Ensembles", ["Program", "PyTorch, ms", "accelerate, ms", "Speed-up"])

    def model(kernels: Sequence[Any], x: Any) -> Any:
        return functools.reduce(lambda x, w: jax.nn.relu(conv(x, w)), kernels, x)

    def in_torch(members: Sequence[Sequence[Any]], x: Any) -> Any:
        def layer(x: Any, w: Any) -> Any:
            return torch.relu(torch.conv2d(x, w, padding=1))

        return torch.stack([functools.reduce(layer, each, x) for each in members])

    ensemble = jax.vmap(acl.accelerate(model), (0, None))
    for images, side, channels in (8, 32, 32), (1, 14, 256):
        x = random((images, side, side, channels))
        stacks = [weights(_MEMBERS, 3, 3, channels, channels) / 2] * 3
        members = [
            [torch.tensor(stack[i]).permute(3, 2, 0, 1) for stack in stacks]
            for i in range(_MEMBERS)
        ]
        members = [[w.contiguous(memory_format=torch.channels_last) for w in m] for m in members]
        loop = functools.partial(in_torch, members, torch.tensor(x).permute(0, 3, 1, 2))
        want = loop().permute(0, 1, 3, 4, 2)
        for how, ours in {
            "closed over": jitted(functools.partial(ensemble, stacks), x),
            "arguments": jitted(ensemble, stacks, x),
        }.items():
            name = f"{_MEMBERS} CNNs on {x.shape}, {how}"
            require_agreement(name, ours(), want, _TOLERANCE)
            times = race({"torch": loop, "ours": ours})
            table.row(name, *map(milliseconds, times.values()), ratio(times, "torch"))


def main() -> None:
    table = Table("Programs", ["Program", "Calls", "jit, ms", "accelerate, ms", "Speed-up"])
    ratios = {}
    for group in (
        tiny,
        loops,
        products,
        mapped,
        convolutions,
        attention,
        norms,
        batched,
        blocks,
        others,
    ):
        for program in group():
            if selected(name := f"{group.__name__}: {program.name}"):
                ratios[name] = compare(name, program, table)
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        note(f"The lowest of {len(ratios)} is {ratios[worst]:.2f}x, for {worst}.")
    if selected("ensembles"):
        compare_ensembles()
