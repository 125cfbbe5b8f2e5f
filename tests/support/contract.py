"""What every operator promises JAX. A test module subclasses `Contract` and lists its examples.

The core does most of this work in one way for all back ends. So `make test` runs the whole contract
on the first back end and its short part on the others, and leaves the rest to `make test-slow`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.conftest import GPU, ON_CUDA, require
from tests.support import assert_close, compiled, custom_calls, random


@dataclasses.dataclass(eq=False)
class Example:
    """`function(*args, backend=...)`. The first argument has a batch of 8.

    `reference` computes the same in plain JAX, independently of the operator's own definition.
    """

    name: str
    function: Callable
    args: tuple
    reference: Callable
    differentiable: tuple = (0,)
    batched: tuple = (0,)  # the arguments that are sharded along their first axis
    variants: Callable | None = None  # (index, argument) -> three values for it, stacked


def _loss(function):
    return lambda *args: jnp.sum(jnp.sin(function(*args)))


def _three(example, index):
    arg = np.asarray(example.args[index])
    custom = example.variants and example.variants(index, arg)
    return np.stack([arg, arg[::-1], arg]) if custom is None else custom


def _mesh(kind):
    if ON_CUDA:
        pytest.skip("needs four devices")
    return jax.make_mesh((4,), ("batch",), axis_types=(kind,), devices=jax.devices("cpu"))


def _values(example, function):
    return jax.jit(function)(*example.args)


def _derivatives(example, function):
    """The tangent, the gradient with its tangent, and a gradient of the gradient."""
    wrt = example.differentiable

    def partial(*values):
        given = dict(zip(wrt, values, strict=True))
        return function(*[given.get(i, arg) for i, arg in enumerate(example.args)])

    point = tuple(example.args[i] for i in wrt)
    direction = tuple(random(arg.shape, seed=7) for arg in point)
    gradient = jax.grad(_loss(partial), tuple(range(len(wrt))))
    second = jax.grad(lambda *p: sum(jnp.sum(g**2) for g in gradient(*p)), tuple(range(len(wrt))))
    return jax.jit(lambda p, d: (jax.jvp(partial, p, d), jax.jvp(gradient, p, d), second(*p)))(
        point, direction
    )


def _grad_and_vmap(example, function, mapped):
    axes = [0 if i == mapped else None for i in range(len(example.args))]
    args = [_three(example, i) if i == mapped else a for i, a in enumerate(example.args)]
    outside = jax.grad(_loss(jax.vmap(function, axes)), example.differentiable)
    inside = jax.vmap(jax.grad(_loss(function), example.differentiable), axes)
    return jax.jit(lambda *a: (outside(*a), inside(*a)))(*args)


def _in_control_flow(example, function):
    def step(total, x):
        run = jax.checkpoint(lambda v: _loss(function)(v, *example.args[1:]))
        return total + lax.cond(total < jnp.inf, run, lambda v: 0.0, x), None

    transform = jax.value_and_grad if 0 in example.differentiable else lambda f: f
    return jax.jit(transform(lambda stack: lax.scan(step, 0.0, stack)[0]))(_three(example, 0))


def _with_gradient(example, function):
    gradient = jax.grad(_loss(function), example.differentiable)
    return lambda *a: (function(*a), gradient(*a) if example.differentiable else None)


def _values_and_gradient(example, function):
    return _values(example, _with_gradient(example, function))


def _in_shard_map(example, function):
    specs = tuple(P("batch") if i in example.batched else P() for i in range(len(example.args)))
    mapped = jax.shard_map(
        function,
        mesh=_mesh(AxisType.Auto),
        in_specs=specs,
        out_specs=P("batch"),
        check_vma=function is not example.reference,
    )
    return _values_and_gradient(example, mapped)


@functools.cache
def _wanted(measure, example, *options):
    """What `measure` gives for the reference, computed once for all tests and back ends."""
    return measure(example, example.reference, *options)


def _short(test):
    """Marks a test that `make test` runs on every back end."""
    test.is_short = True
    return test


class Contract:
    examples = ()
    backends = (GPU, "cpu", "xla") if ON_CUDA else ("cpu", GPU, "xla")

    def pytest_generate_tests(self, metafunc):
        first, *others = self.backends
        marks = () if hasattr(metafunc.function, "is_short") else pytest.mark.slow
        metafunc.parametrize("example", self.examples, ids=lambda example: example.name)
        metafunc.parametrize("name", [first, *(pytest.param(name, marks=marks) for name in others)])

    @pytest.fixture
    def op(self, example, name):
        return functools.partial(example.function, backend=require(name))

    @_short
    def test_eager_jit_and_eval_shape_agree(self, example, op):
        want = _wanted(_values, example)
        assert_close(op(*example.args), want)
        assert_close(jax.jit(op)(*example.args), want)
        with jax.disable_jit():
            assert_close(op(*example.args), want)
        shape = jax.eval_shape(op, *example.args)
        assert (shape.shape, shape.dtype) == (want.shape, want.dtype)

    @_short
    def test_forward_and_gradient_are_native_calls(self, example, op, name):
        forward = custom_calls(op, *example.args)
        assert all(target.startswith(f"acl_{name}") for target in forward)
        assert bool(forward) == (name != "xla")
        if example.differentiable and name != "xla":
            both = jax.value_and_grad(_loss(op), example.differentiable)
            targets = custom_calls(both, *example.args)
            assert len(targets) > len(forward)
            assert all(target.startswith(f"acl_{name}") for target in targets)

    @_short
    @pytest.mark.optimized
    def test_values_and_gradient(self, example, op):
        got = _values_and_gradient(example, op)
        assert_close(got, _wanted(_values_and_gradient, example), 1e-4)

    def test_derivatives(self, example, op):
        if example.differentiable:
            assert_close(_derivatives(example, op), _wanted(_derivatives, example), 1e-4)
        else:
            assert not jnp.issubdtype(jax.eval_shape(op, *example.args).dtype, jnp.inexact)

    def test_vmap_over_each_operand_and_over_all(self, example, op):
        count, reference = len(example.args), jax.jit(example.reference)
        for mapped in {*[(i,) for i in range(count)], tuple(range(count))}:
            stacks = {i: _three(example, i) for i in mapped}
            loop = [
                reference(*[stacks[i][k] if i in stacks else a for i, a in enumerate(example.args)])
                for k in range(3)
            ]
            axes = [min(1, stacks[i].ndim - 1) if i in stacks else None for i in range(count)]
            args = [
                np.moveaxis(stacks[i], 0, axes[i]) if i in stacks else arg
                for i, arg in enumerate(example.args)
            ]
            assert_close(jax.jit(jax.vmap(op, axes))(*args), np.stack(loop))

    def test_grad_and_vmap_in_either_order(self, example, op):
        if not example.differentiable:
            pytest.skip("nothing to differentiate")
        for mapped in range(len(example.args)):
            want = _wanted(_grad_and_vmap, example, mapped)
            assert_close(_grad_and_vmap(example, op, mapped), want, 1e-4)

    def test_scan_cond_and_remat(self, example, op):
        assert_close(_in_control_flow(example, op), _wanted(_in_control_flow, example), 1e-4)

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
    def test_sharded_batch_is_not_gathered(self, example, op, kind):
        mesh = _mesh(kind)
        args = [
            jax.device_put(arg, NamedSharding(mesh, P("batch") if i in example.batched else P()))
            for i, arg in enumerate(example.args)
        ]
        with jax.set_mesh(mesh):
            program = compiled(_with_gradient(example, op), *args)
        assert "all-gather" not in program.as_text()
        assert_close(program(*args), _wanted(_values_and_gradient, example), 1e-4)

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
    def test_sharding_another_axis_gives_the_same_values(self, example, op, kind):
        first, *others = example.args
        axis = next(axis for axis in range(1, first.ndim) if first.shape[axis] % 4 == 0)
        sharded = jax.device_put(first, NamedSharding(_mesh(kind), P(*[None] * axis, "batch")))
        assert_close(jax.jit(op)(sharded, *others), _wanted(_values, example))

    def test_shard_map(self, example, op):
        assert_close(_in_shard_map(example, op), _wanted(_in_shard_map, example), 1e-4)

    def test_export_needs_no_acl_jax(self, example, op):
        exported = jax.export.export(jax.jit(op))(*example.args)
        assert "custom_call" not in exported.mlir_module()
        restored = jax.export.deserialize(exported.serialize())
        assert_close(restored.call(*example.args), _wanted(_values, example))
