"""`accelerate` runs batched products on `matmul`, and q, k and v as one product."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import acl_jax as acl
from tests.support import random
from tests.support.graphs import check, with_gradient

SIZES = dict(zip("abmnkl", (2, 3, 4, 5, 6, 7), strict=True))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("bmk,bkn->bmn", "batched product"),
        ("bkm,bnk->bnm", "batched product"),
        ("mbka,nkab->bamn", "batched product"),
        ("bmkl,blkn->bmn", "batched product"),
        ("abm,abn->mn", "weight gradient of dense"),
        ("abm,abn->nm", "weight gradient of dense"),
        ("amkl,nkl->amn", "product"),
        ("nkl,amkl->anm", "product"),
        ("kml,lank->man", "product"),
    ],
)
def test_any_order_of_axes(family, spelling, name):
    shapes = ([SIZES[letter] for letter in each] for each in spelling.split("->")[0].split(","))
    operands = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    with acl.use_backend(family):
        layers, _ = check(lambda a, b: jnp.einsum(spelling, a, b), *operands)
    assert family in ("xla", "cuda") or layers == [name]


@pytest.mark.parametrize("spelling", ["bk,bkn->bn", "bm,bn->bmn"])
def test_products_with_a_vector_stay(spelling):
    shapes = ([SIZES[letter] for letter in each] for each in spelling.split("->")[0].split(","))
    assert check(lambda a, b: jnp.einsum(spelling, a, b), *map(random, shapes))[0] == []


TOKENS = random((2, 5, 8))
ATTENTION = nn.MultiHeadDotProductAttention(2, bias_init=nn.initializers.normal(1))
VARIABLES = ATTENTION.init(jax.random.key(0), TOKENS)


def test_a_training_step_leaves_no_product_to_xla():
    module = ATTENTION.copy(use_bias=False)  # the gradient of k's bias is only rounding error
    variables = module.init(jax.random.key(0), TOKENS)
    layers, left = check(with_gradient(module.apply), variables, TOKENS, gradient=False)
    assert layers.count("weight gradient of dense") == 4 and "dot_general" not in left


@pytest.mark.parametrize(
    ("function", "notes"),
    [
        (lambda x: ATTENTION.apply(VARIABLES, x), ["q, k, v as one product"]),
        (lambda x: ATTENTION.apply(VARIABLES, x, jnp.sin(x)), ["k, v as one product"]),
        (lambda x: ATTENTION.apply(VARIABLES, x, jnp.sin(x), jnp.cos(x)), []),
    ],
    ids=["self", "cross", "three inputs"],
)
def test_projections_of_one_input_are_joined(function, notes):
    check(function, TOKENS)
    assert [row.note for row in acl.explain(function, TOKENS).layers if "one" in row.note] == notes


def test_a_projection_with_another_user_is_not_joined():
    def function(x):
        q, k = ((x @ random((8, 8), seed=seed)).reshape(2, 5, 2, 4) for seed in (1, 2))
        v = (x @ random((8, 8), seed=3) + 1).reshape(2, 5, 2, 4)
        return jax.nn.dot_product_attention(q, k, v), k

    assert len(check(function, TOKENS)[0]) == 3
    assert "q, v as one product" in [row.note for row in acl.explain(function, TOKENS).layers]


def test_a_residual_joins_across_a_reshape():
    def function(x):
        rows = x.reshape(10, 8) @ random((8, 8), seed=1)
        return jax.nn.gelu(rows.reshape(x.shape) + x) / 1.0

    assert check(function, TOKENS)[0] == ["dense + residual + gelu_tanh"]
