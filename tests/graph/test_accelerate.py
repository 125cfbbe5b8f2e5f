"""`accelerate` and `explain` as a user meets them: arguments, control flow and transformations."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import acl_jax as acl
from tests.support import assert_close, compiled, custom_calls, random
from tests.support.graphs import (
    A,
    W,
    X,
    batch_norm,
    block,
    cases,
    check,
    conv,
    reversed_slope,
    tripled_slope,
    while_loop,
    with_gradient,
)

STACK = np.stack([W, W[::-1], -W])


def network(x, w=W):
    y = lax.reduce_window(block(x, w), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    y = jax.nn.relu(batch_norm(conv(y, w), A))
    y = jnp.concatenate([block(y, w), y], -1)[..., 2:6]
    y = lax.conv(y.transpose(0, 3, 1, 2), w.T, (1, 1), "SAME")
    return jnp.maximum(y, 0).mean((2, 3)) @ W[0, 0]


class TestContainers:
    @cases(
        "function",
        {
            "jit": jax.jit(block),
            "checkpoint": jax.checkpoint(block),
            "scan": lambda x: lax.scan(lambda c, _: (block(c), c.sum()), x, length=2),
            "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, block, x),
            "while": while_loop,
            "custom_jvp": tripled_slope,
            "custom_vjp": reversed_slope,
            "nested": lambda x: lax.map(jax.checkpoint(jax.jit(block)), x[:, None]),
        },
    )
    def test_weights_are_folded_inside(self, function):
        layers, _ = check(function, gradient=function is not while_loop)
        assert layers == ["conv 3x3 + scale + bias + relu"]
        assert acl.explain(function, X).packed_bytes == W.nbytes
        assert "acl_cpu" in str(custom_calls(acl.accelerate(function), X))

    @pytest.mark.parametrize("reverse", [False, True])
    def test_a_scan_over_weights(self, reverse):
        def function(x, stack):
            return lax.scan(lambda c, w: (block(c, w), c[0, 0]), x, stack, reverse=reverse)

        assert len(check(function, X, STACK)[0]) == 1
        assert len(check(lambda x: function(x, STACK))[0]) == len(STACK)
        assert acl.explain(lambda x: function(x, STACK), X).packed_bytes == STACK.nbytes

    @cases(
        "kernel",
        {
            "asarray": lambda: jnp.asarray(W),
            "device_put": lambda: jax.device_put(W),
            "unstacked": lambda: jnp.unstack(STACK)[1],
            "indexed": lambda: jnp.asarray(STACK)[2],
            "standardized": lambda: jax.nn.standardize(W, (0, 1, 2)),
        },
    )
    def test_computed_kernels_are_packed_too(self, kernel):
        check(lambda x: block(x, kernel()), gradient=False)
        assert acl.explain(lambda x: block(x, kernel()), X).packed_bytes == W.nbytes

    def test_effects_keep_their_order(self):
        seen = []

        def function(x):
            jax.debug.callback(lambda _: seen.append("before"), x, ordered=True)
            y = conv(x)
            jax.debug.callback(lambda y: seen.append(float(y.min())), y, ordered=True)
            return jax.nn.relu(y)

        jax.jit(acl.accelerate(function))(X)
        jax.effects_barrier()
        assert seen == ["before", pytest.approx(float(conv(X).min()), rel=1e-5)]

    def test_mutable_references_and_random_keys(self):
        def function(x, key):
            total = jax.new_ref(jnp.zeros_like(x))
            total[...] += block(x) * jax.random.bernoulli(key, 0.5, x.shape)
            return conv(total[...])

        check(function, X, jax.random.key(0), gradient=False)

    def test_a_function_without_layers_is_unchanged(self):
        def function(x):
            return jnp.tanh(jax.jit(jnp.sort)(x).T)

        assert str(jax.make_jaxpr(acl.accelerate(function))(X)) == str(jax.make_jaxpr(function)(X))


class TestArguments:
    def test_everything_but_arrays_is_static(self):
        def function(batch, *, train, activation, name="none"):
            y = activation(conv(batch["x"]))
            return {"y": -y if train else y, "name": name, "count": 3, "nothing": None}

        options = {"train": True, "activation": jax.nn.relu, "name": "test"}
        got, want = (f({"x": X}, **options) for f in (acl.accelerate(function), function))
        assert_close(got.pop("y"), want.pop("y"))
        assert got == want

    def test_an_equinox_module_as_the_function_or_an_argument(self):
        layers = [eqx.nn.Conv2d(6, 3, 3, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu)]
        model = eqx.nn.Sequential(layers)
        assert_close(eqx.filter_jit(acl.accelerate(model))(X[0]), model(X[0]))
        assert_close(eqx.filter_jit(acl.accelerate(lambda m, x: m(x)))(model, X[0]), model(X[0]))

    def test_without_jit_it_sees_new_weights(self):
        weights = {"w": W}
        fast = acl.accelerate(lambda x: block(x, weights["w"]))
        assert_close(fast(X), block(X))
        weights["w"] = -W
        assert_close(fast(X), block(X, -W))

    def test_nan_spreads_only_as_far_as_it_did(self):
        x = X.copy()
        x[0, 0, 0, 0] = np.nan
        function = functools.partial(block, w=W[:1, :1])
        assert_close(jax.jit(acl.accelerate(function))(x), function(x))

    def test_bad_arguments(self):
        with pytest.raises(acl.ValidationError, match=r"accelerate: fn must be a function.*dict"):
            acl.accelerate({})
        with pytest.raises(acl.ValidationError, match="accelerate: backend must be one of"):
            acl.accelerate(block, backend="abacus")
        with pytest.raises(acl.ValidationError, match="explain: fn must be a function"):
            acl.explain(X)


class TestTransformations:
    def test_every_backend(self, family):
        assert_close(jax.jit(acl.accelerate(network, backend=family))(X), network(X), 1e-4)

    @pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
    def test_vmap_in_either_order(self, axes):
        args = [
            a if axis is None else np.stack([a, -a]) for a, axis in zip((X, W), axes, strict=True)
        ]
        want = jax.jit(jax.vmap(network, axes))(*args)
        assert_close(jax.jit(jax.vmap(acl.accelerate(network), axes))(*args), want, 1e-4)
        assert_close(jax.jit(acl.accelerate(jax.vmap(network, axes)))(*args), want, 1e-4)

    def test_forward_and_second_derivatives(self):
        def curvature(function):
            slope = jax.grad(lambda w: jnp.sin(function(X, w)).sum())
            return jax.jit(lambda w: jax.jvp(slope, (w,), (w,)))(W)

        assert_close(curvature(acl.accelerate(block)), curvature(block), 1e-4)

    def test_weights_from_an_outer_trace(self):
        got = jax.grad(lambda w: acl.accelerate(lambda x: block(x, w))(X).sum())(W)
        assert_close(got, jax.grad(lambda w: block(X, w).sum())(W), 1e-4)

    def test_accelerating_twice(self):
        assert_close(jax.jit(acl.accelerate(acl.accelerate(network)))(X), network(X), 1e-4)

    @pytest.mark.parametrize("batch", ["2", "b"])
    def test_export(self, batch):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 6, 4, 4"), X.dtype)
        exported = jax.export.export(jax.jit(acl.accelerate(block)))(shape)
        assert "acl_cpu" not in exported.mlir_module()
        assert_close(exported.call(X), block(X))


class TestSharding:
    x = random((8, 6, 4, 4))

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_a_sharded_batch_is_not_gathered(self, kind):
        want = jax.jit(with_gradient(network))(self.x, W)
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",), (kind,))):
            x = jax.device_put(self.x, NamedSharding(mesh, P("batch")))
            program = compiled(with_gradient(acl.accelerate(network)), x, W)
            assert "all-gather" not in program.as_text() and "acl_cpu" in program.as_text()
            assert_close(program(x, W), want, 1e-4)

    def test_explicitly_sharded_filters_stay_in_xla(self):
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("filters",), (AxisType.Explicit,))):
            w = jax.device_put(W, NamedSharding(mesh, P(None, None, None, "filters")))
            function = functools.partial(conv, out_sharding=P(None, None, None, "filters"))
            got = jax.jit(acl.accelerate(function))(X, w)
            assert "explicitly sharded" in str(acl.explain(function, X, w))
        assert_close(got, conv(X))

    def test_shard_map_in_either_order(self):
        mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,))
        mapped = jax.shard_map(mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        want = jax.jit(with_gradient(mapped(network)))(self.x)
        for fast in mapped(acl.accelerate(network)), acl.accelerate(mapped(network)):
            assert_close(jax.jit(with_gradient(fast))(self.x), want, 1e-4)
            assert "acl_cpu" in str(custom_calls(fast, self.x))


class TestExplain:
    def test_names_the_layers_their_kernels_and_what_is_left(self):
        def function(x):
            with jax.named_scope("stem"):
                return jnp.sort(block(x))

        report = acl.explain(function, jax.ShapeDtypeStruct(X.shape, X.dtype))
        row = str(report).splitlines()[1].split("  ")
        assert row[:3] == ["conv1", "conv 3x3 + scale + bias + relu", "2x6x4x4"]
        assert row[3].split() in [[acl.devices()[0].backend, k] for k in ("conv", "winograd")]
        assert row[-1] == "stem"
        assert [row.primitive for row in report.left] == ["sort"]

    def test_says_what_closing_over_the_weights_would_save(self):
        assert "0.6 kB of weights are arguments" in str(acl.explain(block, X, W))
        assert "arguments" not in str(acl.explain(block, X))

    def test_sees_the_backend_through_jit(self):
        fast = jax.jit(acl.accelerate(block, backend="xla"))
        assert acl.explain(fast, X).layers[0].kernel == "xla"

    def test_lists_operators_that_are_called_directly(self):
        (row,) = acl.explain(lambda x: acl.pad(x, 1), X).layers
        assert row.computes == "pad, called directly"
