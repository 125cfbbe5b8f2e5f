"""`profile`, reports in a notebook, and the names of our calls in JAX's traces."""

import re

import jax
import jax.numpy as jnp
import pytest

import acl_jax as acl
from tests.conftest import require
from tests.support import compiled, random
from tests.support.graphs import conv

X = random((2, 24, 24, 16))
SMALL, LARGE = random((1, 1, 16, 16), seed=1), random((9, 9, 16, 64), seed=2)
SCOPE = "<script>&"


def model(x):
    with jax.named_scope(SCOPE):
        x = jax.nn.relu(conv(x, SMALL))
    return conv(jax.lax.cumlogsumexp(conv(x, SMALL), 1), LARGE).sum()


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("acl_jax.graph.explain.profile._NANOSECONDS", 5e7)


@pytest.mark.filterwarnings("ignore::acl_jax.FallbackWarning")
@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_the_rows_add_up_and_the_slowest_come_first(name):
    found = acl.profile(jax.jit(acl.accelerate(model, backend=require(name))), X)
    times = {row.name: row.milliseconds for row in found.rows}
    assert times.keys() >= {"conv1", "conv2", "conv3", "XLA before conv3"}
    assert ("upload" in times) == (name == "opencl")
    assert list(times.values()) == sorted(times.values(), reverse=True)
    assert sum(times.values()) == pytest.approx(found.milliseconds)
    rows = {row.name: row for row in found.rows}
    assert "cumlogsumexp" in rows["XLA before conv3"].computes
    assert (rows["conv1"].computes, rows["conv1"].scope) == ("conv 1x1 + relu", SCOPE)
    operations = float(rows["conv3"].rate.removesuffix(" GFLOP/s")) * times["conv3"] * 1e6
    assert operations == pytest.approx(2 * LARGE.size * 2 * 24 * 24, rel=0.01)
    assert "#" * 20 in str(found)


def test_gradients_direct_calls_and_plain_functions():
    def names(function):
        return {row.name for row in acl.profile(function, X, "static").rows}

    assert names(lambda x, _: jnp.sin(x)) == {"XLA"}
    assert names(lambda x, _: acl.pool2d(acl.conv2d(x, SMALL), "max", 2)) >= {
        "conv2d 1",
        "max_pool 2",
    }
    assert names(lambda x, _: jax.grad(acl.accelerate(model))(x)) >= {"conv1", "conv2", "conv3"}


def test_it_needs_real_arrays():
    with pytest.raises(acl.ValidationError, match="give it real arrays"):
        acl.profile(model, jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.parametrize("report", [acl.explain, acl.profile])
def test_a_notebook_gets_tables_with_the_scopes_escaped(report):
    marked = report(acl.accelerate(model), X)._repr_html_()
    assert "<table>" in marked and ">conv1</td>" in marked
    assert "&lt;script&gt;&amp;" in marked and SCOPE not in marked


def test_calls_are_named_after_their_layers():
    def names(function):
        return re.findall(
            r"%([\w-]+?)(?:\.\d+)? = .* custom-call\(", compiled(function, X).as_text()
        )

    assert names(acl.accelerate(model)) == ["acl_conv1_to_conv2", "acl_conv3"]
    assert set(names(jax.grad(acl.accelerate(model)))) == {"acl_conv1", "acl_conv2", "acl_conv3"}
    assert names(lambda x: acl.conv2d(x, SMALL)) == ["acl_conv2d"]
