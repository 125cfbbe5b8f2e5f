"""`accelerate` finds attention however it is spelled, and leaves its near misses to XLA."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import acl_jax as acl
from acl_jax.graph import cost
from tests.conftest import four_devices, require
from tests.support import assert_close, compiled, custom_calls, random
from tests.support.graphs import cases, check, logsumexp, with_gradient

# Every axis is as long as another, so that a mistaken axis still fits.
QKV = tuple(random((4, 6, 4, 6), seed=seed) for seed in range(3))
BIAS = random((4, 4, 6, 6), seed=3)
MASK = random((4, 1, 6, 6), seed=4) > -0.5
MASK[..., 2] = True
EMPTY_ROW = MASK & (np.arange(6) != 1)[:, None]
CAUSAL = np.tri(6, dtype=bool)
LOWEST = np.finfo(np.float32).min


def by_hand(on_scores=lambda s: s / 3, softmax=jax.nn.softmax, last="bnts,bsnh->btnh"):
    def attention(q, k, v):
        return jnp.einsum(last, softmax(on_scores(jnp.einsum("btnh,bsnh->bnts", q, k))), v)

    return attention


def as_in_pytorch(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    weights = jax.nn.softmax((q * 6**-0.5) @ k.swapaxes(-1, -2) + BIAS[:1], -1)
    return (weights @ v).transpose(0, 2, 1, 3).reshape(4, 6, 24)


def with_merged_batch(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(16, 6, 6) for x in (q, k, v))
    scores = (q @ k.mT).reshape(4, 4, 6, 6) + jnp.where(MASK, 0, LOWEST)
    return jax.nn.softmax(scores.reshape(16, 6, 6)) @ v


def from_one_projection(q, k, v, shape=(3, 4), axis=2):
    joint = jnp.tanh(jnp.concatenate([q, k, v], 2)).reshape(4, 6, *shape, 6)
    return by_hand()(*jnp.unstack(joint, axis=axis))


def in_windows(q, k, v):
    """Swin's, with one mask for each of an image's two windows."""

    def on_scores(s):
        shifted = (s / 2 + BIAS[:1]).reshape(2, 2, 4, 6, 6) + np.where(MASK[:2], 0, -100.0)
        return shifted.reshape(4, 4, 6, 6)

    return by_hand(on_scores)(q, k, v)


def channels_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bnct,bncs->bnst", q, k) * 0.4, axis=2)
    return jnp.einsum("bnst,bncs->bnct", weights, v)


def softmax_by_hand(s):
    powers = jnp.exp(s - s.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def with_custom_jvp(s):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(s)


def in_jax(**options):
    return functools.partial(jax.nn.dot_product_attention, **options)


def masked_with(fill, mask=MASK):
    return by_hand(lambda s: jnp.where(mask, s / 3, fill))


SPELLINGS = {
    "jax.nn": in_jax(),
    "jax.nn, causal": in_jax(is_causal=True, bias=BIAS),
    "jax.nn, an empty row": in_jax(mask=EMPTY_ROW),
    "jax.nn, a window": in_jax(local_window_size=(1, 2)),
    "jax.nn, lengths": in_jax(key_value_seq_lengths=np.int32([1, 3, 6, 5])),
    "fewer key heads": lambda q, k, v: in_jax()(q, k[:, :, :2], v[:, :, :2]),
    "repeated key heads": lambda q, k, v: by_hand()(q, *(x[:, :, :2].repeat(2, 2) for x in (k, v))),
    "cross": lambda q, k, v: by_hand()(q, k[:, :5], v[:, :5, :, :3]),
    "one input": lambda q, k, v: by_hand()(q, q, q),
    "Flax": nn.dot_product_attention,
    "Flax, masked": functools.partial(nn.dot_product_attention, bias=BIAS, mask=EMPTY_ROW),
    "mapped": jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T / 2) @ v, 1, 1)),
    "one head": lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "PyTorch": as_in_pytorch,
    "merged batch": with_merged_batch,
    "three in one": from_one_projection,
    "three in each head": functools.partial(from_one_projection, shape=(4, 3), axis=3),
    "windows": in_windows,
    "channels first": channels_first,
    "custom derivative": by_hand(softmax=with_custom_jvp),
    "custom derivative, mapped": by_hand(softmax=jax.vmap(with_custom_jvp, 2, 2)),
    "minus infinity": masked_with(-jnp.inf),
    "a mild mask": masked_with(-2.0),
    "mask, then scale": by_hand(lambda s: jnp.where(EMPTY_ROW, s, -4.0) / 2),
    "a causal table": masked_with(-1e9, CAUSAL),
    "nearly causal": masked_with(-1e9, np.tri(6, k=1, dtype=bool)),
    "causal, transposed": masked_with(-1e9, CAUSAL.T),
    "hidden where set": by_hand(lambda s: jnp.where(CAUSAL, -1e9, s)),
    "bias minus scores": by_hand(lambda s: (BIAS - s) * 0.5),
    "a bias for each query": by_hand(lambda s: s + BIAS[..., :1]),
}
FORWARD_ONLY = {
    "where": by_hand(softmax=lambda s: jax.nn.softmax(s, where=EMPTY_ROW)),
    "softmax by hand": by_hand(softmax=softmax_by_hand),
    "a temperature for each head": by_hand(lambda s: s * np.abs(BIAS[:1, :, :1, :1])),
    "logsumexp": by_hand(softmax=lambda s: jnp.exp(s - logsumexp(s, -1))),
    "shifted twice": by_hand(lambda s: s - s.max(-1, keepdims=True)),
    "shared keys": lambda q, k, v: by_hand()(
        q, *(jnp.broadcast_to(x[:1], q.shape) for x in (k, v))
    ),
}


def after_softmax(step):
    return by_hand(softmax=lambda s: step(jax.nn.softmax(s)))


def with_its_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
    return jnp.einsum("bnts,bsnh->btnh", weights, v), weights


NEAR_MISSES = {
    "over the queries": by_hand(softmax=lambda s: jax.nn.softmax(s, -2)),
    "over the heads": by_hand(softmax=lambda s: jax.nn.softmax(s, 1)),
    "over two axes": by_hand(softmax=lambda s: jax.nn.softmax(s, (-1, -2))),
    "transposed weights": by_hand(last="bnst,bsnh->btnh"),
    "capped": by_hand(lambda s: 5 * jnp.tanh(s / 5)),
    "clipped": by_hand(lambda s: jnp.clip(s, -2, 2)),
    "a scale for each key": by_hand(lambda s: s * BIAS[0, 0, 0]),
    "bias after a mask": by_hand(lambda s: jnp.where(MASK, s, -3.0) + BIAS),
    "two masked scores": by_hand(lambda s: jnp.where(MASK, jnp.where(CAUSAL, s, -1.0), -3.0)),
    "masked by its scores": by_hand(lambda s: jnp.where(s > 0, s, -1e9)),
    "constant scores": by_hand(jax.lax.stop_gradient),
    "constant weights": after_softmax(jax.lax.stop_gradient),
    "dropout": after_softmax(lambda p: jnp.where(MASK, p / 0.7, 0)),
    "masked afterwards": after_softmax(lambda p: jnp.where(MASK, p, 0)),
    "an epsilon": after_softmax(lambda p: p + 1e-6),
    "logarithms": by_hand(softmax=jax.nn.log_softmax),
    "its weights are returned": with_its_weights,
}


def layers(function, *args, **options):
    report = acl.explain(acl.accelerate(function, **options), *args)
    return [row.computes for row in report.layers if "attention" in row.computes]


def assert_agrees(function, *args, backend="cpu"):
    """In its values, and in its gradients taken outside `accelerate` and inside."""
    fast = functools.partial(acl.accelerate, backend=backend)
    forms = with_gradient(function), with_gradient(fast(function)), fast(with_gradient(function))
    value, want, *found = jax.jit(lambda *a: [f(*a) for f in (fast(function), *forms)])(*args)
    assert_close([value, *found], [want[0], want, want], 5e-5)


@cases("function", SPELLINGS)
def test_spellings(function):
    assert_agrees(function, *QKV)
    assert len(layers(function, *QKV)) == 1
    assert len(layers(with_gradient(function), *QKV)) == 2


@cases("function", FORWARD_ONLY)
def test_spellings_whose_written_gradient_may_stay_in_xla(function):
    assert_agrees(function, *QKV)
    assert len(layers(function, *QKV)) == 1


@cases("function", NEAR_MISSES)
def test_near_misses(function):
    assert_agrees(function, *QKV)
    assert not layers(function, *QKV)


@pytest.mark.parametrize("name", ["Flax, masked", "three in one", "windows", "jax.nn, causal"])
def test_in_one_region_on_opencl(opencl, name):
    assert_agrees(SPELLINGS[name], *QKV, backend=opencl)
    assert len(custom_calls(acl.accelerate(SPELLINGS[name], backend=opencl), *QKV)) == 1


def test_an_empty_row_of_minus_infinity_is_nan():
    function = masked_with(-jnp.inf, EMPTY_ROW)
    got = acl.accelerate(function)(*QKV)
    assert np.isnan(got[:, 1]).all()
    np.testing.assert_allclose(got, function(*QKV), atol=1e-5)


def test_a_learned_bias_and_a_given_mask():
    def function(q, k, v, bias):
        return by_hand(lambda s: jnp.where(v[:, None, None, :, 0, 0] > -1, s + bias, -1e9))(q, k, v)

    assert_agrees(function, *QKV, BIAS[0])
    assert len(layers(with_gradient(function), *QKV, BIAS[0])) == 2


def test_a_learned_temperature():
    def function(q, k, v, temperature):
        return by_hand(lambda s: jnp.where(MASK, s * temperature, -1e9))(q, k, v)

    assert_agrees(function, *QKV, BIAS[:1, :, :1, :1])
    assert layers(function, *QKV, BIAS[:1, :, :1, :1])


def test_a_gradient_that_is_altered_is_not_taken_for_the_usual_one():
    doubled = jax.custom_vjp(lambda p: p)
    doubled.defvjp(lambda p: (p, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
    assert_agrees(after_softmax(doubled), *QKV)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_floats(dtype):
    narrow = [x.astype(dtype) for x in QKV]
    got = acl.accelerate(nn.dot_product_attention)(*narrow)
    assert got.dtype == dtype
    assert layers(nn.dot_product_attention, *narrow)
    assert_close(np.float32(got), nn.dot_product_attention(*map(np.float32, narrow)), 2e-2)


def test_transformations_keep_working():
    function = SPELLINGS["Flax, masked"]

    def transformed(f):
        def loss(q):
            return jnp.sin(f(q, *QKV[1:])).sum()

        stack = np.stack(QKV)
        return (
            jax.jvp(f, QKV, QKV[::-1]),
            jax.jvp(jax.grad(loss), QKV[:1], QKV[1:2]),
            jax.vmap(f, (None, 0, None))(QKV[0], stack, QKV[2]),
            jax.lax.map(jax.grad(jax.checkpoint(loss)), stack),
            jax.linear_transpose(lambda v: f(*QKV[:2], v), QKV[2])(QKV[0]),
        )

    got, want = jax.jit(lambda: list(map(transformed, (acl.accelerate(function), function))))()
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("batch"), P(None, None, "batch")], ids=["batch", "heads"])
def test_sharded(kind, spec):
    mesh, function = four_devices("cpu", axis_types=(kind,)), with_gradient(by_hand())
    args = [jax.device_put(x, NamedSharding(mesh, spec)) for x in QKV]
    with jax.set_mesh(mesh):
        program = compiled(acl.accelerate(function), *args)
    assert_close(program(*args), function(*QKV), 5e-5)
    assert spec != P("batch") or "all-gather" not in program.as_text()


def test_a_flax_layer_stores_no_scores(monkeypatch):
    monkeypatch.setattr(cost, "every_layer_pays", False)
    layer, x = nn.MultiHeadDotProductAttention(2), jax.ShapeDtypeStruct((1, 4000, 32), np.float32)
    weights = jax.eval_shape(layer.init, jax.random.key(0), x)
    step = acl.accelerate(jax.grad(lambda weights, x: layer.apply(weights, x).var()))
    assert compiled(step, weights, x).memory_analysis().temp_size_in_bytes < 4000**2


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_a_flax_layer_with_its_projections_is_one_call(name):
    layer = nn.MultiHeadDotProductAttention(4, bias_init=nn.initializers.normal(1))
    x, backend = random((2, 7, 24)), require(name)
    function = functools.partial(layer.apply, jax.jit(layer.init)(jax.random.key(0), x))
    assert_agrees(function, x, backend=backend)
    report = acl.explain(acl.accelerate(function, backend=backend), x)
    assert [row.name for row in report.layers if row.computes == "dense + bias"] == [
        f"projection{number}" for number in (1, 4)
    ]
    assert len(custom_calls(acl.accelerate(function, backend=backend), x)) == 1


@pytest.mark.parametrize(
    ("formula", "bias", "computes"),
    [
        ("btnh,nhx->btx", (1, 1, 6), "dense + bias"),
        ("btnh,hnx->xbt", (6, 1, 1), "dense + bias"),
        ("btnh,nhx->btx", (1, 6, 1), "dense"),
        ("btnh,xyh->bxtny", (1, 4, 1, 1, 6), "dense + bias"),
        ("btnh,xyh->bytnx", (1, 6, 1, 1, 1), "dense + bias"),
        ("btnh,xyh->bxtny", (4, 1, 1, 1, 6), "dense"),
    ],
)
def test_a_projection_takes_only_a_bias_along_its_own_axes(formula, bias, computes):
    w = random((6, 4, 6) if ",hn" in formula else (4, 6, 6), seed=5)
    found, _ = check(lambda x: jnp.einsum(formula, x, w) + random(bias, seed=6), QKV[0])
    assert found == [computes]
