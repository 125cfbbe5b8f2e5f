"""What every layer is, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from acl_jax.core.choice import FACTORS_ONLY, Choice
from acl_jax.core.fused import call_fused
from acl_jax.core.invocation import Constant, overlay
from acl_jax.graph import cost
from acl_jax.graph.nodes import Graph, Node, Op
from acl_jax.tensor.view import SubTensor


class Layer(Op):
    """An operation on our kernels, with one result. If `writes_views`, `apply` takes `out`."""

    is_ours = True
    precision: str | None = None  # what its own equations say, in the words of `precision=`
    has_weights: ClassVar[bool] = True  # whether a `vmap` over its second input makes a loop of it
    reads_views: ClassVar[bool] = False  # whether `apply` takes a view as its first input
    # The fields with one entry for each axis, and the entry that leaves an axis alone.
    per_axis: ClassVar[dict[str, Any]] = {}

    @property
    def writes_views(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return self.kind

    @property
    def series(self) -> str:
        """What its name starts with. The layers of a series are numbered together."""
        return self.kind

    @property
    def xla_transposes_too(self) -> bool:
        """Whether XLA would need the transposes around it as well, which then cost nothing."""
        return True

    def estimate(self, site: cost.Site) -> cost.Times:
        """Its time on the CPU, and XLA's for what it replaces."""
        raise NotImplementedError

    def multiplying_on(self, backend: Choice) -> Choice:
        """The choice with this layer's precision. Three bfloat16 products still need permission."""
        if (self.precision, backend.precision) == (FACTORS_ONLY, "bfloat16"):
            return backend
        is_stated = self.precision and (self.precision != "bfloat16_3x" or backend.precision)
        return backend._replace(precision=self.precision) if is_stated else backend

    def describe(self) -> str:
        return self.kind

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        raise NotImplementedError

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        return [self.apply(inputs, backend)]

    @property
    def axes(self) -> list[int]:
        """The axes that the fields in `per_axis` act on."""
        return active_axes(vars(self), self.per_axis)


def active_axes(fields: Any, neutral: dict[str, Any]) -> list[int]:
    entries = ((name, *item) for name in neutral for item in enumerate(fields.get(name) or ()))
    return sorted({axis for name, axis, entry in entries if entry != neutral[name]})


def has_layers(graph: Graph) -> bool:
    return any(node.op.is_ours for node in graph.walk())


def format_size(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def deal_inputs(
    nodes: Sequence[Node], inputs: Sequence[Any], skip: int = 0
) -> list[tuple[Node, list[Any]]]:
    """Deals `inputs` out to the nodes. The first `skip` of all, and of each, are not dealt."""
    remaining = iter(inputs[skip:])
    return [(node, [next(remaining) for _ in node.inputs[skip:]]) for node in nodes]


def differentiate_as(
    plain: Callable[[Sequence[Any]], Any], fused: Callable[[Sequence[Any]], Any], inputs: Any
) -> Any:
    """`fused(inputs)`, except that derivatives, `checkify` and the like see `plain(inputs)`."""
    traced = [i for i, x in enumerate(inputs) if x is not None and not isinstance(x, Constant)]
    fixed = [None if i in traced else x for i, x in enumerate(inputs)]
    return call_fused(
        lambda *arrays: fused(overlay(fixed, traced, arrays)),
        lambda *arrays: plain(overlay(fixed, traced, arrays)),
        *[inputs[i] for i in traced],
    )
