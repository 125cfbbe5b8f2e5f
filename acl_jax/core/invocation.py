"""The static half of a primitive's equation: how its arguments become the operator's operands.

An operator's own rules see dense, unmapped operands. Views, `out=`, operands known while tracing
and `vmap` axes are recorded here, and every rule in `core` peels them off in the same way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from acl_jax.core.axes import Batch, BatchRule, resolve_batch
from acl_jax.core.call import Shaped
from acl_jax.core.choice import Choice
from acl_jax.tensor.cutout import Cutout

Struct = jax.ShapeDtypeStruct
_T = TypeVar("_T")


class Options(Mapping[str, Any]):
    """An operator's static arguments, hashable."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._values.items())


class Constant:
    """An operand whose value is known while tracing, so that a back end can pack it once."""

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike, load: Callable[[], ArrayLike]
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        # Not a value, so that derived weights need not be kept beside their source.
        self.load = load

    @classmethod
    def of(cls, array: np.ndarray | jax.Array) -> Constant:
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"constant {self.dtype}{list(self.shape)}"


def materialize(operand: _T | Constant) -> _T | jax.Array:
    """A `Constant` as a JAX array. Anything else is returned as it is."""
    return jnp.asarray(operand.load()) if isinstance(operand, Constant) else operand


class OperatorRules(Protocol):
    """What the transformation and lowering rules use of an `Operator`, which documents it."""

    name: str
    primitive: Primitive
    shape_rule: Callable[..., Any]
    definition: Callable[..., Any]
    batch: BatchRule
    image_index: int | None
    linear: dict[int, str]
    jvp: Callable[..., Any] | None
    pull_back: Callable[..., dict[int, jax.Array]] | None
    is_linear: Callable[[Invocation], bool]
    takes_result_shape: bool

    def bind(
        self,
        *operands: Any,
        backend: str | Choice | None,
        result_shape: tuple[int, ...] | None = None,
        **options: Any,
    ) -> Any: ...

    def apply(self, invocation: Invocation, args: Sequence[jax.Array]) -> list[jax.Array]: ...

    def transpose(
        self, slot: int, operands: Sequence[Any], cotangent: jax.Array
    ) -> tuple[OperatorRules, list[Any]]: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Invocation:
    """Everything about one use of an operator but its traced arguments."""

    operator: OperatorRules
    options: Options
    backend: Choice
    # For each operand: the index of its argument, a Constant, or None if it was left out.
    slots: tuple[int | Constant | None, ...]
    view: Cutout | None = None  # of argument 0
    out: Cutout | None = None  # of argument `parent`, which the result replaces
    parent: int | None = None
    # For each vmap that is not a batch axis, outermost first: which arguments have its axis.
    vmap_axes: tuple[tuple[bool, ...], ...] = ()
    result_shape: tuple[int, ...] | None = None  # where the operands do not determine it

    def __repr__(self) -> str:
        extras = {name: vars(self)[name] for name in ("view", "out", "vmap_axes", "result_shape")}
        shown = " ".join(f"{name}={value}" for name, value in extras.items() if value)
        return f"<{self.backend!r} {self.options!r} {shown}".rstrip() + ">"

    def replace(self, **changes: Any) -> Invocation:
        return dataclasses.replace(self, **changes)

    @property
    def keywords(self) -> dict[str, Any]:
        """What the operator's shape rule and definition take besides the operands."""
        shape = {} if self.result_shape is None else {"result_shape": self.result_shape}
        return {**self.options, **shape}

    @property
    def batch(self) -> Batch:
        return resolve_batch(self.operator.batch, self.options)

    @property
    def has_cutouts(self) -> bool:
        return self.view is not None or self.out is not None

    def operands(self, args: Sequence[_T]) -> list[_T | Constant | None]:
        """The operator's operands, given the primitive's arguments."""
        return [args[slot] if isinstance(slot, int) else slot for slot in self.slots]

    def inner(self) -> Invocation:
        """The invocation inside the outermost vmap axis."""
        return self.replace(vmap_axes=self.vmap_axes[1:])

    def in_axes(self) -> list[int | None]:
        """The outermost vmap axis, as `jax.vmap` takes it."""
        return [0 if mapped else None for mapped in self.vmap_axes[0]]

    def without_cutouts(self, run: Runner, args: Sequence[jax.Array]) -> list[jax.Array]:
        """Calls `run` on a copy of the view, and copies its result into `out`."""
        dense = [self.view.read(args[0]) if self.view else args[0], *args[1:]]
        slots, dense = into_slots(self.operands(dense))
        results = run(self.replace(slots=slots, view=None, out=None, parent=None), dense)
        if self.out is None or self.parent is None:
            return list(results)
        return [self.out.write(args[self.parent], results[0])]

    def operand_types(self, args: Sequence[Shaped]) -> list[Struct | None]:
        """The shape and dtype of each operand as the operator sees it."""
        for has_axis in self.vmap_axes:
            args = [
                Struct(a.shape[mapped:], a.dtype) for a, mapped in zip(args, has_axis, strict=True)
            ]
        types = [None if a is None else Struct(a.shape, a.dtype) for a in self.operands(args)]
        if self.view is not None:
            types[0] = Struct(self.view.shape(args[0].shape), args[0].dtype)
        return types

    def dense_result_types(self, args: Sequence[Shaped]) -> list[Struct]:
        """What the operator's shape rule gives. This is where bad configurations are refused."""
        return as_list(self.operator.shape_rule(*self.operand_types(args), **self.keywords))

    def result_types(self, args: Sequence[Shaped]) -> list[Struct]:
        """The types of the primitive's results, with their vmap axes, or of `out`'s parent."""
        if self.vmap_axes:
            has_axis = self.vmap_axes[0]
            inner = [Struct(a.shape[m:], a.dtype) for a, m in zip(args, has_axis, strict=True)]
            size = args[has_axis.index(True)].shape[0]
            return [Struct((size, *r.shape), r.dtype) for r in self.inner().result_types(inner)]
        results = self.dense_result_types(args)
        if self.parent is None:
            return results
        return [Struct(args[self.parent].shape, args[self.parent].dtype)]


Runner = Callable[[Invocation, Sequence[jax.Array]], list[jax.Array]]


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def into_slots(
    operands: Sequence[_T | Constant | None],
) -> tuple[tuple[int | Constant | None, ...], list[_T]]:
    """Splits operands into `Invocation.slots` and the primitive's arguments."""
    slots: list[int | Constant | None] = []
    args: list[_T] = []
    for operand in operands:
        if operand is None or isinstance(operand, Constant):
            slots.append(operand)
        else:
            slots.append(len(args))
            args.append(operand)
    return tuple(slots), args


def overlay(base: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """`base`, with `values` in place of the items at `indices`."""
    given = dict(zip(indices, values, strict=True))
    return [given.get(index, item) for index, item in enumerate(base)]
