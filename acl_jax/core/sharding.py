"""Runs every operator shard by shard, so that a sharded batch is never gathered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from acl_jax.core.exchange import regroup
from acl_jax.core.invocation import Invocation, Runner
from acl_jax.core.labels import Labels, axis_labels
from acl_jax.ir.jaxprs import no_mesh

MeshAxes = tuple[str, ...]


class _Split:
    """Which mesh axes each labelled axis is split over. Every other axis stays whole."""

    def __init__(
        self, invocation: Invocation, args: Sequence[Any], results: Sequence[Any], mesh: Any
    ) -> None:
        self.mesh = mesh
        self.inputs, self.outputs = axis_labels(invocation, args, results)
        self.sizes: dict[str, int] = {}
        for array, labels in zip([*args, *results], self.inputs + self.outputs, strict=True):
            for size, label in zip(array.shape, labels, strict=True):
                if label:
                    self.sizes[label] = size
        self.axes: dict[str, MeshAxes] = {}
        for arg, labels in zip(args, self.inputs, strict=True):
            spec = getattr(arg.sharding, "spec", ())
            for entry, label in zip(spec, labels, strict=False):
                if entry and label:
                    self._claim(label.lower(), entry if isinstance(entry, tuple) else (entry,))

    def _claim(self, label: str, axes: MeshAxes) -> None:
        taken = {name for names in self.axes.values() for name in names}
        size = self.sizes[label]
        if label not in self.axes and not taken & set(axes) and size % self.count(axes) == 0:
            self.axes[label] = axes

    def count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def over(self, label: str | None) -> MeshAxes:
        return self.axes.get((label or "").lower(), ())

    def sharding(self, labels: Labels) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[self.over(x) or None for x in labels]))

    def reduction_axes(self, labels: Labels) -> MeshAxes:
        kept = {label.lower() for label in labels if label}
        return tuple(a for label, axes in self.axes.items() if label not in kept for a in axes)


def _explicit_mesh(avals: Sequence[Any]) -> Any:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), None)


def result_avals(
    invocation: Invocation, avals: Sequence[jax.core.ShapedArray]
) -> list[jax.core.ShapedArray]:
    """The shape rule's results, sharded and varying as the arguments are."""
    types = invocation.result_types(avals)
    mesh = _explicit_mesh(avals)
    if mesh is None:
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in types]
    split = _Split(invocation, avals, types, mesh)
    return [
        avals[0].update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=split.sharding(labels)
        )
        for result, labels in zip(types, split.outputs, strict=True)
    ]


def align_types(invocation: Invocation, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The arguments, cast so that their types agree on how the work is split."""
    avals = [jax.typeof(arg) for arg in args]
    mesh = _explicit_mesh(avals)
    if mesh is None:
        return args
    split = _Split(invocation, avals, invocation.result_types(avals), mesh)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [
        _make_varying(_reshard(arg, split.sharding(labels)), varying)
        for arg, labels in zip(args, split.inputs, strict=True)
    ]


def cast_like(value: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    """A cotangent with the sharding of the operand that it belongs to."""
    return _make_varying(_reshard(value, aval.sharding), aval.manual_axis_type.varying)


def _reshard(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    if tuple(jax.typeof(array).sharding.spec) == tuple(sharding.spec):
        return array
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(array, sharding.spec)


def _make_varying(array: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def run_partitioned(
    run: Runner, invocation: Invocation, args: Sequence[jax.Array]
) -> list[jax.Array]:
    """Calls `run` on the shards that XLA's partitioner settles on."""
    # The partitioner's callback is named by its address, which would defeat the persistent cache.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        split = _Split(invocation, arguments, results, mesh)

        def run_shard(*shards: Any) -> tuple[Any, ...]:
            with no_mesh():  # this is traced while compiling, under whatever mesh the user has set
                return tuple(_run_shard(run, invocation, split, shards))

        return (
            mesh,
            run_shard,
            tuple(map(split.sharding, split.outputs)),
            tuple(map(split.sharding, split.inputs)),
        )

    def run_whole(*arrays: Any) -> tuple[Any, ...]:
        return tuple(run(invocation, arrays))

    # The name reaches the cache's key, where the whole's plan may not show what a shard's can do.
    run_whole.__name__ = invocation.backend.precision or "whole"
    whole = jax.jit(run_whole)  # jit holds the constants
    call = custom_partitioning(lambda *arrays: whole(*arrays))
    rule, sizes = _sharding_rule(invocation, args)
    call.def_partition(partition=partition, sharding_rule=rule, **sizes)
    return list(call(*args))


def _sharding_rule(invocation: Invocation, args: Sequence[Any]) -> tuple[str, dict[str, int]]:
    results = invocation.result_types(args)
    inputs, outputs = axis_labels(invocation, args, results)
    arrays = list(zip([*args, *results], inputs + outputs, strict=True))
    sizes = {x: n for array, labels in arrays for n, x in zip(array.shape, labels, strict=True)}
    runs: dict[str, int] = {}

    def factor(label: str | None, unique: str) -> str:
        if label is None or label.islower():
            return label or unique
        whole, one_run = sizes[label], sizes[label.lower()]
        if whole == one_run:
            return label.lower()
        if one_run <= 1:
            return unique
        runs["runs"] = whole // one_run
        return f"({label.lower()} runs)"

    terms = [
        " ".join(factor(label, f"whole{i}_{axis}") for axis, label in enumerate(labels))
        for i, (_, labels) in enumerate(arrays)
    ]
    return f"{', '.join(terms[: len(args)])} -> {', '.join(terms[len(args) :])}", runs


def _run_shard(
    run: Runner, invocation: Invocation, split: _Split, shards: Sequence[jax.Array]
) -> list[jax.Array]:
    def regroup_labelled(array: jax.Array, labels: Labels, *, to_runs: bool) -> jax.Array:
        for axis, label in enumerate(labels):
            if label and label.isupper() and split.over(label):
                runs = split.sizes[label] // split.sizes[label.lower()]
                axes = split.over(label)
                array = regroup(array, axis, runs, axes, split.count(axes), to_runs=to_runs)
        return array

    args = [regroup_labelled(a, x, to_runs=True) for a, x in zip(shards, split.inputs, strict=True)]
    op = invocation.operator
    if op.image_index is not None and split.over("n"):
        images = split.sizes["n"] // split.count(split.over("n"))
        slot = invocation.slots[op.image_index]
        assert isinstance(slot, int)
        args[slot] = args[slot].at[..., 0].add(-lax.axis_index(split.over("n")) * images)
    if invocation.result_shape is not None:
        labels = split.outputs[0][len(invocation.vmap_axes) :]
        sizes = zip(invocation.result_shape, labels, strict=True)
        invocation = invocation.replace(
            result_shape=tuple(size // split.count(split.over(label)) for size, label in sizes)
        )
    return [
        _sum_shards(
            regroup_labelled(result, labels, to_runs=False),
            split.reduction_axes(labels),
            invocation,
        )
        for result, labels in zip(run(invocation, args), split.outputs, strict=True)
    ]


def _sum_shards(partial: jax.Array, axes: MeshAxes, invocation: Invocation) -> jax.Array:
    if not axes:
        return partial
    if not invocation.options.get("fill"):
        return lax.psum(partial, axes)
    fill = np.frombuffer(invocation.options["fill"], partial.dtype)[0]
    return lax.psum(partial - fill, axes) + fill  # every shard adds the fill; count it once
