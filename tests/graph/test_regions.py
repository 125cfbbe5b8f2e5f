"""`accelerate` on OpenCL: how many calls a function becomes, and that they compute the same."""

import functools
import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.opencl import backend
from acl_jax.core.backend import choose
from acl_jax.regions import compiler
from acl_jax.regions.steps import Computation, Request, Step, Variable
from tests.support import assert_close, assert_same, compiled, custom_calls, models, random
from tests.support.calibration import calibrate, error
from tests.support.graphs import W, X, block, cases, conv, reversed_slope, tripled_slope, while_loop

pytestmark = pytest.mark.usefixtures("opencl")

# PoCL takes up to half a minute to build a model's programs, so most are only run on request.
IS_THOROUGH = "ACL_JAX_TEST_EXAMPLES" in os.environ
on_opencl = functools.partial(acl.accelerate, backend="opencl")


def calls(program):
    return program.as_text().count('custom_call_target="acl_opencl"')


def run_whole(fast, *args):
    """The results of a function that leaves nothing to XLA."""
    program = compiled(fast, *args)
    assert calls(program) == program.as_text().count("custom-call(") == 1
    assert " fusion(" not in program.as_text()
    return program(*args)


def check(function, *args, count=1):
    args = args or (X,)
    program = compiled(on_opencl(function), *args)
    assert calls(program) == count
    assert_close(program(*args), jax.jit(function)(*args), 1e-4)
    report = acl.explain(on_opencl(function), *args)
    assert len(report.regions) == count
    return report


def ring(x):
    """An operator whose one program is quick to build."""
    return acl.pad(x, {1: 1}, "wrap")


@functools.cache
def prepared(name, form):
    """A model with a softmax, its arguments, and the keywords for `accelerate`."""
    model = models.MODELS[name]()

    def function(weights, x):
        return jax.tree.map(lambda y: y + jax.nn.softmax(y), model.apply(weights, x))

    if form == "arguments":
        return function, (model.weights, model.batch(2)), {}
    closed = functools.partial(function, model.weights)
    options = {"calibration": calibrate(closed, [model.batch(8)])} if form == "int8" else {}
    return closed, (model.batch(2),), {"storage": form} if form == "float16" else options


FORMS = {"closed": 1e-4, "arguments": 1e-4, "float16": 5e-3, "int8": 1e-2}  # with tolerances
EVERY_MODEL = [(name, form) for name in models.MODELS for form in FORMS]
COUNTED = [(n, f) for n, f in EVERY_MODEL if f == "closed" or n in ("resnet", "mobilenet", "unet")]
RUN = [("resnet", "closed"), ("unet", "closed")]


class TestModels:
    @pytest.mark.parametrize(("name", "form"), EVERY_MODEL if IS_THOROUGH else COUNTED)
    def test_a_model_is_one_call(self, name, form, monkeypatch):
        unbuilt = types.SimpleNamespace(key=0, largest_group=256)
        monkeypatch.setattr(backend, "build_kernel", lambda *_: unbuilt)
        function, args, options = prepared(name, form)
        with acl.use_backend("opencl"):
            text = jax.jit(acl.accelerate(function, **options)).lower(*args).as_text()
        assert text.count("custom_call @") == text.count("custom_call @acl_opencl") == 1
        if (name, form) != ("scanned", "arguments"):  # where the loop itself stays in XLA
            assert text.count("stablehlo.") == 1

    @pytest.mark.parametrize(("name", "form"), EVERY_MODEL if IS_THOROUGH else RUN)
    def test_values(self, name, form):
        function, args, options = prepared(name, form)
        reference = acl.accelerate(function, **options) if form == "int8" else function
        got = run_whole(on_opencl(function, **options), *args)
        assert_close(got, jax.jit(reference)(*args), FORMS[form])


class TestStorage:
    def test_float16_halves_the_weights_and_adds_only_two_conversions(self):
        def function(x):
            return block(block(block(x).reshape(2, 4, 6, 4), -W), W[::-1])

        fast = on_opencl(function, storage="float16")
        got, want = run_whole(fast, X), function(X)
        assert got.dtype == np.float32 and 1e-5 < error(got, want) < 3e-3
        (half,), (full,) = (acl.explain(f, X).regions for f in (fast, on_opencl(function)))
        assert full.resident_bytes - half.resident_bytes == 3 * W.nbytes // 2
        assert half.launches == full.launches + 2

    def test_a_fill_is_kept_even_if_float16_cannot_hold_it(self):
        def function(x):
            return [acl.pad(x, 1, constant_values=fill) for fill in (1.5, 1e9)]

        small, large = run_whole(on_opencl(function, storage="float16"), X)
        assert_same(small, np.pad(X.astype(np.float16), 1, constant_values=1.5).astype(np.float32))
        assert_same(large, np.pad(X, 1, constant_values=1e9))

    def test_refusals(self):
        with pytest.raises(acl.ValidationError, match=r"storage must be one of .*float16"):
            on_opencl(block, storage="int8")
        with pytest.raises(acl.ValidationError, match=r'is for backend="opencl", but .* is cpu'):
            acl.accelerate(block, backend="cpu", storage="float16")
        with pytest.raises(acl.ValidationError, match="the back end is auto"):
            acl.accelerate(block, storage="float16")(X)


class TestDivision:
    def test_an_unsupported_equation_splits_a_run_and_is_named(self):
        report = check(lambda x: ring(jax.lax.cumlogsumexp(ring(x) + 1, 1)), count=2)
        assert [(row.after, row.primitive) for row in report.splits] == [(1, "cumlogsumexp")]
        assert [row.regions for row in report.layers] == [(1,), (2,)]
        assert [row.primitive for row in report.left] == ["cumlogsumexp"]
        first = report.regions[0]
        assert (first.launches, first.uploaded_bytes) == (2, X.nbytes)
        assert first.downloaded_bytes == X.nbytes * 8 // 6
        assert "not on opencl: it has no kernel for cumlogsumexp" in str(report)

    def test_one_that_is_independent_does_not(self):
        def function(x):
            y, other = ring(x), jax.lax.cumlogsumexp(x, 1)
            return ring(y) + 1, ring(other), jax.lax.lgamma(y)

        assert not check(function).splits

    def test_constants_are_folded_and_stay_on_the_device(self):
        (region,) = check(lambda x: ring(ring(x) + jnp.cumsum(jnp.sin(jnp.arange(4.0))))).regions
        assert (region.uploaded_bytes, region.resident_bytes, region.launches) == (X.nbytes, 16, 3)

    def test_glue_without_an_operator_stays_in_xla(self):
        check(lambda x: jnp.tanh(x) + 1, count=0)
        report = check(lambda x: jnp.tanh(jax.lax.cumlogsumexp(ring(x), 1)))
        assert {row.primitive for row in report.left} == {"cumlogsumexp", "tanh"}

    def test_an_operator_on_another_back_end_splits_it(self):
        report = check(lambda x: ring(acl.pad(ring(x), 1, backend="cpu")), count=2)
        assert "called on cpu" in report.splits[0].reason

    def test_effects_keep_their_order(self):
        seen = []

        def function(x):
            for _ in range(2):
                x = ring(x)
                jax.debug.callback(lambda y: seen.append(y.shape[1]), x, ordered=True)
            return x

        jax.jit(on_opencl(function))(X)
        jax.effects_barrier()
        assert seen == [8, 10]
        assert [row.reason for row in acl.explain(on_opencl(function), X).splits] == [
            "it has effects"
        ]

    def test_results_that_repeat_or_are_not_computed(self):
        def function(x):
            y = ring(x)
            return y, y, y.ravel(), x, x.ravel(), np.float32(2), jnp.zeros(3), y[:0]

        check(function)

    def test_a_concatenation_is_only_its_branches(self):
        report = check(lambda x: jnp.concatenate([block(x), block(x, -W)], -1))
        assert report.regions[0].launches == 2 * check(block).regions[0].launches

    def test_writing_in_place_spares_values_that_are_still_needed(self):
        def function(x):
            y = ring(x)
            later = y[::-1] + 1
            filled = [acl.fill_border(each, 1, "constant") for each in (y, x, jnp.asarray(X))]
            return later, acl.fill_border(filled[0], 2, "constant"), *filled

        x = jnp.asarray(X)
        check(function, x)
        assert_same(x, X)

    def test_the_tuner_sees_each_operator_and_its_settings_are_used(self, choosing):
        def lowered():
            return jax.jit(on_opencl(lambda x: ring(block(x)))).lower(X).as_text()

        with tuning_cache.noting() as noted:
            default = lowered()
        assert [call.name for _, call in noted] == ["conv2d", "pad"]
        choosing(group="32")
        assert lowered() != default


class TestWithoutGlue:
    """The compiler on a back end that can only run operators, played by OpenCL."""

    @pytest.fixture(autouse=True)
    def hide_the_glue_kernels(self, monkeypatch):
        monkeypatch.setattr(compiler, "GlueBackend", type("Unused", (), {}))

    def test_free_steps_join_jobs_and_others_split_them(self):
        report = check(lambda x: ring(ring(x[None]).reshape(2, 12, -1, 1).transpose(0, 1, 3, 2)))
        assert report.regions[0].launches == 2
        report = check(lambda x: ring(ring(x).transpose(0, 2, 1, 3)), count=2)
        assert [row.primitive for row in report.splits] == ["transpose"]

    def test_results_that_repeat_or_are_not_computed(self):
        def function(x):
            y = ring(x)
            return y, y, y.ravel(), x, x.ravel(), ring(jnp.cumsum(jnp.asarray(X), 1))

        check(function)

    def test_branches_write_into_one_buffer_even_from_two_regions(self):
        def function(x, between=lambda y: y):
            return jnp.concatenate([block(x), block(between(block(x, -W)))], -1).ravel()

        check(function)
        check(functools.partial(function, between=jax.lax.bessel_i0e), count=2)

    def test_writing_in_place_spares_values_that_are_still_needed(self):
        def fill(x):
            return acl.fill_border(x, 1, "constant")

        check(lambda x: fill(ring(x)[None]))
        check(lambda x: (fill(fill(x[None])[0]), ring(x), fill(jnp.asarray(X))))
        check(lambda x: (fill((y := ring(x))[None]), ring(y)), count=2)


def test_steps_need_no_jaxpr():
    x, flipped, y, z = (Variable(X.shape, X.dtype) for _ in range(4))
    two, request = Variable((), X.dtype, 2.0), Request(choose("opencl"), operator="by hand")
    steps = [
        Step("rev", {"dimensions": (1,)}, (x,), (flipped,), request),
        Step("mul", {}, (flipped, two), (y,), request),
        Step("unheard_of", {}, (y,), (z,), request, origin="mine"),
    ]
    computation = Computation([x], steps, [z])
    region, left = compiler.compile_regions(
        backend.OPENCL, request.backend.device, computation
    ).parts
    assert (left.name, left.origin) == ("unheard_of", "mine")
    assert_same(jax.jit(functools.partial(region.emit, None))(X)[0], 2 * X[:, ::-1])


def with_slope(function):
    return jax.value_and_grad(lambda *args: (function(*args) ** 2).sum())


class TestTransformations:
    @cases(
        "function",
        {
            "scan": lambda x: lax.scan(lambda c, _: (block(block(c) + 1), c), x, length=2),
            "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, lambda x: block(block(x) + 1), x),
            "while": while_loop,
            "calls": lambda x: jax.checkpoint(block)(tripled_slope(reversed_slope(x))),
            "twice": on_opencl(lambda x: block(block(x) + 1)),
        },
    )
    def test_a_body_is_one_call(self, function):
        check(function)

    def test_a_gradient_is_a_call_each_way(self):
        def function(x):
            return jax.checkpoint(block)(block(x) + 1)

        program = compiled(with_slope(on_opencl(function)), X)
        assert calls(program) == 2
        assert_close(program(X), jax.jit(with_slope(function))(X), 1e-4)

    def test_custom_derivatives_are_kept(self):
        def function(x):
            return reversed_slope(tripled_slope(x))

        assert_close(*(jax.jit(with_slope(f))(X) for f in (on_opencl(function), function)), 1e-4)

    def test_forward_and_second_derivatives(self):
        def curvature(function):
            return jax.jit(lambda x: jax.jvp(with_slope(function), (x,), (x,)))(X)

        def function(x):
            return ring(ring(x) ** 2)

        assert_close(curvature(on_opencl(function)), curvature(function))

    def test_a_result_that_has_no_slope_stays_so(self):
        def loss(x):
            y, steps = on_opencl(lambda x: (ring(x), lax.stop_gradient(x)))(x)
            return y.sum() + lax.while_loop(lambda s: s < 9, lambda s: s + 5, steps.max())

        assert_same(jax.jit(jax.grad(loss))(X), jax.grad(lambda x: ring(x).sum())(X))

    def test_weights_from_an_outer_trace(self):
        def loss(wrap, w):
            return wrap(lambda x: conv(x, w))(X).sum()

        got, want = (
            jax.jit(jax.grad(loss, 1), static_argnums=0)(f, W) for f in (on_opencl, jax.jit)
        )
        assert_close(got, want, 1e-4)

    def test_vmap(self):
        def function(x, other):
            return block(block(x) + 1), ring(other)

        args, axes = (np.stack([X, -X], 1), X), ((1, None), (0, None))
        got = run_whole(jax.vmap(on_opencl(function), *axes), *args)
        assert_close(got, jax.vmap(function, *axes)(*args), 1e-4)

    def test_vmap_over_weights_is_a_loop(self):
        function, stack = functools.partial(block, X), np.stack([W, -W])
        assert_close(jax.jit(jax.vmap(on_opencl(function)))(stack), jax.vmap(function)(stack), 1e-4)

    def test_eager_calls_and_export(self):
        assert_close(on_opencl(block)(X), block(X), 1e-4)
        exported = jax.export.export(jax.jit(on_opencl(block)))(X)
        assert "acl_opencl" not in exported.mlir_module()
        assert_close(exported.call(X), block(X))

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_a_sharded_batch_is_not_gathered(self, kind):
        x = random((8, *X.shape[1:]))
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",), (kind,))):
            sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
            program = compiled(on_opencl(lambda x: block(block(x) + 1)), sharded)
            got = program(sharded)
        assert "all-gather" not in program.as_text() and calls(program) == 2
        assert_close(got, block(block(x) + 1), 1e-4)

    def test_each_shard_of_a_shard_map_is_one_call(self):
        def function(x):
            return jax.lax.cumlogsumexp(block(block(x) + jnp.ones(4)), 1) + jnp.arange(4.0)

        mesh, x = jax.make_mesh((4,), ("batch",), (AxisType.Auto,)), random((8, *X.shape[1:]))
        mapped = jax.shard_map(mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        for fast in mapped(on_opencl(function)), on_opencl(mapped(function)):
            assert custom_calls(fast, x) == ["acl_opencl"]
            assert_close(jax.jit(fast)(x), function(x), 1e-4)
