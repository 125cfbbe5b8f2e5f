"""`accelerate(precision=)`, and models whose own arrays are bfloat16."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.cpu import backend as cpu_backend
from tests.support import assert_close, assert_same, custom_calls, random
from tests.support.graphs import conv, with_gradient
from tests.support.matrix_units import forcing, rounded

X, W = random((2, 6, 7, 32)), random((3, 3, 32, 32), seed=1) / 16


@pytest.fixture
def tiles():
    with forcing("model"):
        yield


def in_bfloat16(function, *args, **options):
    """For each layer, whether `explain` says that it multiplies so."""
    report = acl.explain(acl.accelerate(function, **options), *args)
    return [row.kernel.partition("(")[2].partition(" ")[0] or "float32" for row in report.layers]


class Block(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(64, (3, 3), dtype=self.dtype)(x))
        x = nn.max_pool(x, (2, 1), padding="SAME").reshape(len(x), -1, 64)
        x += nn.MultiHeadDotProductAttention(2, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(64, dtype=self.dtype)(nn.gelu(nn.Dense(96, dtype=self.dtype)(x)))


@pytest.fixture(scope="module")
def variables():
    return Block().init(jax.random.key(0), X)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 3e-2), ("bfloat16_3x", 1e-4)])
def test_a_model_and_its_gradient(tiles, variables, precision, tolerance):
    def model(x):
        return Block().apply(variables, x)

    assert in_bfloat16(model, X, precision=precision).count(precision) == 6
    assert set(in_bfloat16(model, X)) == {"float32"}
    got, want = (jax.jit(f)(X) for f in (acl.accelerate(model, precision=precision), model))
    assert got.dtype == np.float32
    assert_close(got, want, tolerance)

    step = with_gradient(lambda w, x: jnp.tanh(conv(x, w)))
    assert in_bfloat16(step, W, X, precision=precision) == [precision] * 3
    assert_close(jax.jit(acl.accelerate(step, precision=precision))(W, X), step(W, X), tolerance)


@pytest.mark.parametrize(
    ("stated", "permitted", "used"),
    [
        ("highest", "bfloat16", "float32"),
        ("high", "bfloat16", "bfloat16_3x"),
        ("high", "float32", "float32"),
        ("default", "bfloat16", "bfloat16"),
    ],
)
def test_a_layer_keeps_the_precision_that_it_states(tiles, stated, permitted, used):
    def model(x):
        with jax.default_matmul_precision(stated):
            y = conv(x, W).reshape(2, 42, 32) @ W[0, 0]
            y = jnp.einsum("bij,bkj->bik", y, y + 1)[:, :, None]
            return jax.nn.dot_product_attention(y, y, y)

    assert in_bfloat16(model, X, precision=permitted) == [used] * 4


def test_operators_inside_follow_unless_they_say_otherwise(tiles):
    def model(x):
        return acl.conv2d(acl.conv2d(x, W), W, precision="float32")

    assert in_bfloat16(model, X, precision="bfloat16") == ["bfloat16", "float32"]


def test_a_bfloat16_model_needs_no_permission_and_is_one_call(tiles, variables):
    def model(x):
        return Block(jnp.bfloat16).apply(variables, x)

    fast = acl.accelerate(model)
    assert in_bfloat16(model, X).count("bfloat16") == 6
    assert custom_calls(fast, X) == ["acl_cpu_layers"]
    got = jax.jit(fast)(X)
    assert got.dtype == jnp.bfloat16
    assert_close(got, Block().apply(variables, X), 3e-2)


def test_a_rounding_that_the_model_asks_for_stays():
    def model(x):
        return conv(
            conv(x, W).astype(jnp.bfloat16).astype(jnp.float32), np.eye(32, dtype="f4")[None, None]
        )

    got = jax.jit(acl.accelerate(model))(X)
    assert_same(got, rounded(got))


@pytest.fixture
def stored(monkeypatch):
    """For each launch that is compiled, its kernel and whether its result is in bfloat16."""
    found, encode = [], cpu_backend.encode_job

    def note(device, launches, *args):
        found.extend(
            (each.kernel, each.plan["result_type"] == "bfloat16")
            for each in launches
            if "result_type" in each.plan
        )
        return encode(device, launches, *args)

    monkeypatch.setattr(cpu_backend, "encode_job", note)
    return found


def test_tensors_between_products_are_stored_in_bfloat16_and_nothing_changes(tiles, stored):
    def model(x):
        x = nn.max_pool(jax.nn.relu(conv(x, W)), (2, 2), padding="SAME")
        x = conv(jax.nn.standardize(conv(x, W[:1, :1])), W[..., :21])
        return conv(jax.nn.leaky_relu(x), W[:, :, :21])

    narrow = jax.jit(acl.accelerate(model, precision="bfloat16"))(X)
    assert [kernel for kernel, is_narrow in stored if not is_narrow] == ["conv_bfloat16"] * 2
    assert {("max_pool", True), ("row_norm", True)} < set(stored)
    assert_same(narrow, acl.accelerate(model, precision="bfloat16")(X))  # a call for each layer


@pytest.mark.parametrize(
    "function", [jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False), jax.nn.silu]
)
def test_an_activation_that_is_stored_in_bfloat16_has_all_of_its_digits(tiles, stored, function):
    eye = np.eye(32, dtype=np.float32)
    x = rounded(np.linspace(-9, 9, 32 * 64).reshape(-1, 32))
    x[:3] = np.array([[np.nan], [1e30], [-1e30]])

    got = jax.jit(acl.accelerate(lambda x: function(x @ eye) @ eye[::-1], precision="bfloat16"))(x)
    assert stored[0] == ("conv_bfloat16", True)
    with jax.enable_x64():
        want = function(rounded(x).astype(np.float64))[:, ::-1]
    np.testing.assert_allclose(got, want, rtol=2**-8 + 4e-4, atol=1e-14)


def test_attention_reads_and_writes_bfloat16(tiles, stored):
    def model(x):
        q, k, v = (conv(x, w[None]).reshape(2, 42, 1, 32) for w in W)
        return conv(jax.nn.dot_product_attention(q, k, v, scale=0.25).reshape(x.shape), W)

    narrow = jax.jit(acl.accelerate(model, precision="bfloat16"))(X)
    assert [is_narrow for _, is_narrow in stored] == [True] * 4 + [False]
    assert_same(narrow, acl.accelerate(model, precision="bfloat16")(X))


@pytest.mark.parametrize(
    ("factors", "stream", "precision", "is_rounded"),
    [
        (jnp.float32, jnp.float32, "bfloat16", True),
        (jnp.float32, jnp.float32, "bfloat16_3x", False),
        (jnp.bfloat16, jnp.bfloat16, "float32", True),
        (jnp.bfloat16, jnp.float32, "float32", False),
        (jnp.bfloat16, jnp.float32, "bfloat16", True),
    ],
)
def test_a_residual_is_rounded_only_with_permission(
    tiles, stored, factors, stream, precision, is_rounded
):
    def model(x):
        x = conv(x.astype(factors), W.astype(factors)).astype(stream)
        for w in W:
            x += conv(x.astype(factors), w[None].astype(factors)).astype(stream)
        return x

    got = jax.jit(acl.accelerate(model, precision=precision))(X)
    assert [is_narrow for _, is_narrow in stored] == [is_rounded] * 3 + [False]
    assert_close(got, model(X), 1e-4 if precision == "bfloat16_3x" else 3e-2)


@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_result_overwrites_only_a_residual_that_is_dead(tiles, is_read_again):
    def model(x):
        first = jax.nn.relu(conv(x, W))
        second = conv(jax.nn.relu(conv(first, W)), W) + first
        third = conv(second, W) + second  # which reads its residual's neighbours too
        return conv(third, W) + (first if is_read_again else x)

    assert_close(jax.jit(acl.accelerate(model, precision="bfloat16_3x"))(X), model(X), 1e-4)


def test_explain_says_so_if_nothing_is_faster():
    fast = acl.accelerate(lambda x: conv(x, W), precision="bfloat16", backend="cpu:portable")
    assert "used by 0 of the layers" in str(acl.explain(fast, X))
    assert_close(jax.jit(fast)(X), conv(X, W))
    with pytest.raises(acl.ValidationError, match="precision must be one of"):
        acl.accelerate(conv, precision="half")
