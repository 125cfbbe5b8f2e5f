import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, random, vectors
from tests.support.vectors import acl_activation, is_float


@vectors.cases("activation", where=is_float)
def test_acl_activation(case):
    case.check(acl.activation(case.tensor("input"), acl_activation(case.params)))


@vectors.cases("softmax", where=is_float)
def test_acl_softmax(case):
    case.check(acl.softmax(case.tensor("input"), **case.params))


@vectors.cases("batch_normalization")
def test_acl_batch_norm(case):
    tensors = {name: case.tensor(name) for name in ("mean", "var", "beta", "gamma")}
    activation = acl_activation(case.params["activation"])
    case.check(
        acl.batch_norm(
            case.tensor("input"),
            **tensors,
            epsilon=case.params["epsilon"],
            activation=activation,
            layout=case.layout,
        )
    )


@pytest.mark.parametrize("name", ["relu", "relu6", "silu", "hard_swish", "sigmoid", "elu", "tanh"])
def test_names_mean_what_they_do_in_jax(name):
    x = np.float32([-7, -3, -1, 0, 1, 3, 6, 7])
    ours, theirs = (lambda v: acl.activation(v, name.upper())), getattr(jax.nn, name)
    assert_close(*(jax.vmap(jax.value_and_grad(function))(x) for function in (ours, theirs)))
    assert np.isnan(ours(np.nan))


def test_add_broadcasts():
    a, b = random((3, 1, 4)), random((2, 1))
    assert_close(acl.add(a, b, activation="relu"), np.maximum(a + b, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acl.add(np.ones(2), np.ones(3)), "add: shapes .* do not broadcast"),
        (lambda: acl.softmax(np.ones(2), 1), "axis 1 is outside x"),
        (
            lambda: acl.batch_norm(np.ones((2, 3)), np.ones(2), np.ones(3)),
            r"mean must have shape \(3,\)",
        ),
        (lambda: acl.Activation("lu_bounded_relu", 0, 1), "a is the upper bound"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        call()
