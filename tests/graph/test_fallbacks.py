"""A back end that was named says so, once, when it leaves work to another."""

import warnings

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.scipy.sparse.linalg import cg

import acl_jax as acl
from acl_jax.core.backend import backends
from tests.conftest import four_devices
from tests.support.graphs import A, W, X, batch_norm, block, cases, conv


def model(x, w=W):
    return block(block(x, w), w)


def messages(*actions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in actions:
            action()
    ours = [each for each in caught if each.category is acl.FallbackWarning]
    assert all(each.filename == __file__ for each in ours)
    return [str(each.message) for each in ours]


def partitioned(f):
    sharding = jax.NamedSharding(four_devices("cpu", axis_types=AUTO), jax.P("batch"))
    return jax.jit(f).lower(jax.device_put(np.tile(X, (2, 1, 1, 1)), sharding))


def lower(f, *args):
    return jax.jit(lambda *given: f(*given)).lower(*args or (X,))


AUTO = (jax.sharding.AxisType.Auto,)
SYMBOLIC = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 4, 4"), X.dtype)
CAUSES = {
    "no jit": (model, lambda f: f(X), "not traced by jax.jit"),
    "a gradient without jit": (model, lambda f: jax.vjp(f, X)[1](X), "not traced by jax.jit"),
    "vmap": (model, lambda f: lower(jax.vmap(f, (None, 0)), X, np.stack([W, W])), "over weights"),
    "partitioned": (model, partitioned, "jit partitions the program"),
    "checkify": (model, lambda f: lower(checkify.checkify(f, checkify.nan_checks)), "checkify"),
    "jet": (conv, lambda f: lower(lambda x: jet.jet(jax.jit(f), (x,), ((x,),))), "jet expands"),
    "export": (model, lambda f: jax.export.export(jax.jit(f))(X), "has to be portable"),
    "symbolic": (model, lambda f: jax.export.export(jax.jit(f))(SYMBOLIC), "are symbolic"),
    "split": (
        lambda x: block(jax.lax.lgamma(block(x))),
        lower,
        "leaves lgamma, which splits a region",
    ),
    "integers": (lambda x: conv(x.astype(int), W.astype(np.int32)), lower, "it is int32"),
    "solver": (lambda x: cg(conv, x)[0], lower, "inside custom_linear_solve"),
}


@cases("function, use, reason", CAUSES)
def test_each_function_warns_once(opencl, function, use, reason):
    for _ in range(2):
        fast = acl.accelerate(function, backend=opencl)
        assert not messages(lambda fast=fast: acl.explain(fast, X))
        (message,) = messages(*[lambda fast=fast: use(fast)] * 2)
        assert "opencl" in message and reason in message


@cases("function, use, reason", CAUSES)
def test_nothing_is_said_if_no_back_end_was_named(function, use, reason):
    assert not messages(lambda: use(acl.accelerate(function)))


def test_nothing_is_said_if_the_back_end_does_the_work(family):
    def function(x):
        y = lax.fori_loop(0, 2, lambda _, y: block(y), block(x))
        return jax.nn.relu(batch_norm(conv(y), A)).sum()

    fast = acl.accelerate(function, backend=family)
    mapped = jax.vmap(acl.accelerate(model, backend=family))
    assert not messages(lambda: lower(jax.grad(fast)), lambda: lower(mapped, X[None]))


def test_the_cpu_needs_no_jit():
    assert not messages(lambda: acl.accelerate(model, backend="cpu")(X))


def test_a_missing_kernel_is_reported(opencl, monkeypatch):
    monkeypatch.delitem(backends()[opencl].implementations, "conv2d")
    fast = acl.accelerate(lambda x: acl.conv2d(model(x), W), backend=opencl)
    expected = ["opencl leaves conv2d to cpu: it has no kernel for this operator"]
    assert messages(lambda: lower(fast), lambda: lower(jax.jacrev(fast))) == expected
    with acl.use_backend(opencl):
        assert messages(*[lambda: acl.conv2d(X, W)] * 2) == expected


def test_a_warning_that_is_an_error_is_raised_every_time(opencl):
    fast = acl.accelerate(model, backend=opencl)
    with warnings.catch_warnings(action="error", category=acl.FallbackWarning):
        for _ in range(2):
            with pytest.raises(acl.FallbackWarning):
                fast(X)


def test_explain_says_if_a_function_was_never_accelerated():
    fast = acl.accelerate(model)
    for plain in model, jax.jit(model):
        assert "This function is not accelerated" in repr(acl.explain(plain, X))
    for function in fast, jax.jit(fast), lambda x: fast(x) + 1:
        assert "not accelerated" not in repr(acl.explain(function, X))
