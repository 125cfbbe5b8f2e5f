"""`attention` against `jax.nn`, NumPy in float64, PyTorch and ONNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.matmul import attention as cpu_planner
from acl_jax.ops.matmul.attention import attend
from acl_jax.tensor.scores import Scoring
from tests.support import assert_close, compiled, random
from tests.support.contract import Contract, Example
from tests.support.executables import run_on_each

# Below, at and above the edges of vectors, strips and blocks.
TOKENS = st.sampled_from([1, 2, 7, 16, 17, 63, 64, 65, 96, 97, 130, 193, 270])
FEATURES = st.sampled_from([1, 3, 8, 16, 20, 32, 64, 72])


def flags(shape, share=0.7, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def compare(backends, ours, theirs, *args, tolerance=2e-5):
    """The values and all gradients of `ours(*args, backend=...)` and of `theirs(*args)`."""

    def run(*args, backend):
        function = theirs if backend == "jax" else functools.partial(ours, backend=backend)
        result, pull_back = jax.vjp(function, *args)
        return function(*args), result, pull_back(jnp.asarray(random(result.shape, seed=9)))

    *found, want = run_on_each([*backends, "jax"], run, *args)
    for got in found:
        for mine, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            # With one key, gradients are zero only as differences of numbers near one.
            slack = tolerance * np.abs(np.nan_to_num(right)).max(initial=4)
            np.testing.assert_allclose(mine, right, rtol=0, atol=slack)


def one_head(values):
    return np.float32(values).reshape(-1, 1, 1)


@pytest.mark.parametrize(
    ("q", "k", "v", "options", "want"),
    [
        (
            [1, 1],
            [0, 1, 2],
            [10, 20, 60],
            {"mask": np.bool_([[1, 1, 0], [0, 0, 0]])},
            [17.3105858, 30],
        ),
        ([0, 0], [1, 2, 3, 4], [1, 2, 4, 9], {"is_causal": True}, [1, 1.5]),
        ([256], [-1024, -1023.99609375], [0, 1], {}, [0.7310586]),
    ],
    ids=["a row wholly masked", "causal with more keys", "very low scores"],
)
def test_known_values(everywhere, q, k, v, options, want):
    function = functools.partial(acl.attention, scale=1, **options)
    for got in everywhere(function, *map(one_head, (q, k, v))):
        np.testing.assert_allclose(got.ravel(), want, rtol=1e-6)


@given(
    queries=TOKENS,
    keys=TOKENS,
    features=FEATURES,
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    is_causal=st.booleans(),
    mask_axes=st.none() | st.tuples(*[st.booleans()] * 4),
    bias_axes=st.none() | st.tuples(*[st.booleans()] * 4),
)
def test_equals_jax(natives, queries, keys, features, heads, is_causal, mask_axes, bias_axes):
    def shape(axes):
        return tuple(np.where(axes, (2, heads[0], queries, keys), 1).tolist())

    q = random((2, queries, heads[0], features))
    k, v = (random((2, keys, heads[1], features), seed=seed) for seed in (1, 2))
    bias = bias_axes and random(shape(bias_axes), seed=3)
    options = {"mask": mask_axes and flags(shape(mask_axes)), "is_causal": is_causal}
    compare(
        natives,
        lambda q, k, v, bias, backend: acl.attention(
            q, k, v, bias=bias, **options, backend=backend
        ),
        lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias, **options),
        *(q, k, v, bias),
    )


def spelled(q, k, v, mask, softmax):
    scores = jnp.einsum("...tnh,...snh->...nts", q, k) / 2
    return jnp.einsum("...nts,...snh->...tnh", softmax(scores, mask), v)


def filled_with(score):
    return Scoring(0.5, masked_score=score), lambda x, m: jax.nn.softmax(jnp.where(m, x, score))


@pytest.mark.parametrize(
    ("scoring", "softmax"),
    [
        *map(filled_with, (-np.inf, -1e9, float(np.finfo(np.float32).min), -3.0)),
        (Scoring(0.5, zeroes_masked=True), lambda x, mask: jax.nn.softmax(x, where=mask)),
    ],
    ids=["infinity", "1e9", "lowest", "too mild to skip", "where"],
)
@pytest.mark.parametrize("has_empty_rows", [False, True])
def test_skipped_blocks_keep_each_spellings_answer(natives, scoring, softmax, has_empty_rows):
    q, k, v = random((200, 1, 8)), random((300, 1, 8), seed=1), random((300, 1, 5), seed=2)
    mask = np.abs(np.arange(200)[:, None] - np.arange(300))[None] < 20
    mask[:, 70:75] &= not has_empty_rows
    compare(
        [*natives, "xla"],
        lambda *qkv, backend: attend(*qkv, None, mask, scoring=scoring, backend=backend),
        lambda *qkv: spelled(*qkv, mask, softmax),
        *(q, k, v),
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_zeros_are_for_a_row_without_keys_and_not_for_scores_of_minus_infinity(
    everywhere, is_causal
):
    q, k, v = (random((70, 1, 4), seed=seed) for seed in range(3))
    bias, mask = np.zeros((1, 70, 70), np.float32), flags((1, 70, 70))
    bias[0, 66], mask[0, 67], mask[0, 5, :6] = -np.inf, False, False
    attended = mask & np.tri(70, dtype=bool) if is_causal else mask
    want = spelled(q, k, v, attended, lambda x, m: jax.nn.softmax(x + bias, where=m))
    assert np.isnan(want[66]).all() and not want[67].any()
    scoring = Scoring(0.5, is_causal, zeroes_masked=True)
    for got in everywhere(functools.partial(attend, scoring=scoring), q, k, v, bias, mask):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_spoils_only_its_row(everywhere, bad):
    q, k, v = (random((130, 2, 8), seed=seed) for seed in range(3))
    bias = np.zeros((2, 130, 130), np.float32)
    bias[0, 3, 100], bias[1, 70, :100], bias[1, 71] = bad, bad, bad
    want = jax.nn.dot_product_attention(q, k, v, bias)
    for got in everywhere(
        lambda *qkv, backend: acl.attention(*qkv, bias=bias, backend=backend), q, k, v
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    "heads",
    [(range(3), range(3, 6), range(6, 9)), (range(0, 9, 3), range(1, 9, 3), range(2, 9, 3))],
)
def test_heads_are_read_in_place(natives, heads):
    def ours(x, backend):
        return attend(x, x, x, None, None, scoring=Scoring(0.3), heads=heads, backend=backend)

    def theirs(x):
        return jax.nn.dot_product_attention(*(x[:, :, np.array(h)] for h in heads), scale=0.3)

    compare([*natives, "xla"], ours, theirs, random((2, 21, 9, 12)))


def test_batch_axes_broadcast(natives):
    q, k, v = (
        random((3, 2, 9, 2, 4)),
        random((2, 11, 2, 4), seed=1),
        random((3, 1, 11, 2, 6), seed=2),
    )
    mask = flags((2, 1, 9, 11))
    compare(
        [*natives, "xla"],
        lambda *qkv, backend: acl.attention(*qkv, mask=mask, scale=0.5, backend=backend),
        lambda *qkv: spelled(*qkv, mask[None], filled_with(-1e30)[1]),
        *(q, k, v),
    )


@pytest.mark.parametrize("threads", [1, 5, 16])
def test_any_number_of_threads(isas, monkeypatch, threads):
    monkeypatch.setattr(cpu_planner, "threads", lambda: threads)
    q, k, v = (random((700 + threads, 2, 16), seed=seed) for seed in range(3))
    ours, theirs = (
        functools.partial(f, is_causal=True) for f in (acl.attention, jax.nn.dot_product_attention)
    )
    compare(isas, ours, theirs, q, k, v)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 1e-2), ("float16", 2e-3)])
def test_half_floats_are_summed_in_float32(natives, dtype, tolerance):
    def narrow(function):
        return lambda *qkv, **options: function(*(x.astype(dtype) for x in qkv), **options).astype(
            "f4"
        )

    def theirs(*qkv):
        return jax.nn.dot_product_attention(*(x.astype("f4") for x in qkv))

    qkv = [random((70, 2, 16), seed=seed) for seed in range(3)]
    assert acl.attention(*(x.astype(dtype) for x in map(jnp.asarray, qkv))).dtype == dtype
    compare(natives, narrow(acl.attention), narrow(theirs), *qkv, tolerance=tolerance)


def test_memory_is_linear_in_the_tokens(family):
    def gradient(x):
        return jax.grad(lambda x: acl.attention(x, x, x, is_causal=True, backend=family).sum())(x)

    x = jax.ShapeDtypeStruct((16000, 1, 64), np.float32)
    is_linear = compiled(gradient, x).memory_analysis().temp_size_in_bytes < 16000**2
    assert is_linear == (family != "xla")


@pytest.mark.parametrize(("queries", "keys", "features"), [(0, 3, 4), (3, 0, 4), (3, 2, 0)])
def test_empty_arrays(family, queries, keys, features):
    q, k, v = (
        jnp.ones((queries, 2, features)),
        jnp.ones((keys, 2, features)),
        jnp.ones((keys, 2, 5)),
    )
    got = acl.attention(q, k, v, backend=family)
    np.testing.assert_array_equal(got, np.full((queries, 2, 5), float(keys > 0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": random((5, 8))}, r"must be \[..., tokens, heads, features\]"),
        ({"q": random((2, 5, 4, 7))}, "q has 7 features in each head, but k has 8"),
        ({"q": random((2, 5, 3, 8))}, "q has 3 heads, which is no multiple of k's 2"),
        ({"q": random((3, 5, 4, 8))}, "batch axes do not broadcast"),
        ({"v": random((2, 7, 2, 8))}, "k and v must have the same tokens and heads"),
        ({"k": np.ones((2, 6, 2, 8), int)}, "k must hold floats"),
        ({"mask": random((5, 6))}, "mask must hold booleans"),
        ({"mask": flags((6, 5))}, "mask must broadcast to"),
        ({"bias": random((1, 1, 1, 5, 6))}, "bias must broadcast to"),
        ({"scale": "big"}, "scale"),
        ({"is_causal": "yes"}, "is_causal"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(change, message):
    given = {"q": random((2, 5, 4, 8)), "k": random((2, 6, 2, 8)), "v": random((2, 6, 2, 8))}
    with pytest.raises(acl.ValidationError, match=f"^attention: .*{message}"):
        jax.eval_shape(lambda: acl.attention(**given | change))


def test_a_pull_back_can_be_transposed(family):
    q, k, v = (random((9, 2, 4), seed=seed) for seed in range(3))

    def there_and_back(function):
        result, pull_back = jax.vjp(function, q, k, v)
        return jax.linear_transpose(pull_back, result)((v, q, k))

    ours = functools.partial(acl.attention, backend=family)
    assert_close(there_and_back(ours), there_and_back(jax.nn.dot_product_attention), 1e-4)


@pytest.mark.peers
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(64, 96), (65, 97), (257, 191)])
def test_equals_pytorch(native, queries, keys, is_causal):
    import torch

    qkv = random((2, queries, 4, 24)), *(random((2, keys, 2, 24), seed=seed) for seed in (1, 2))
    given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in qkv]
    want = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in given), is_causal=is_causal, enable_gqa=True
    ).transpose(1, 2)
    want.backward(torch.tensor(qkv[0], dtype=torch.float64))
    got, pull_back = jax.vjp(
        functools.partial(acl.attention, is_causal=is_causal, backend=native), *qkv
    )
    assert_close(got, want.detach().float().numpy())
    assert_close(pull_back(jnp.asarray(qkv[0])), tuple(x.grad.float().numpy() for x in given), 1e-4)


class TestContract(Contract):
    examples = (
        Example(
            "attention",
            lambda q, k, v, bias, backend: acl.attention(
                q, k, v, bias=bias, is_causal=True, backend=backend
            ),
            (
                random((8, 12, 4, 6)),
                random((8, 9, 2, 6), seed=1),
                random((8, 9, 2, 6), seed=2),
                random((1, 4, 1, 9), seed=3),
            ),
            functools.partial(jax.nn.dot_product_attention, is_causal=True),
            differentiable=(0, 1, 2, 3),
            batched=(0, 1, 2),
        ),
    )
