"""Views of arrays, and `unpack`, which gives every kind of tensor argument one form."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import dimensions, entry_point, integers
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.cutout import Cutout
from acl_jax.tensor.info import SubTensorInfo, TensorInfo, quantization_of_box
from acl_jax.tensor.quantization import QTensor, QuantizationInfo, fit_to_shape

Tensor = jax.Array | QTensor


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class SubTensor:
    """A box inside `parent`, made by `sub_tensor`. Operators read it without copying it out."""

    parent: Any
    _cutout: Cutout

    @property
    def coords(self) -> tuple[int, ...]:
        return self._cutout.coords(self.parent.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._cutout.shape(self.parent.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.parent.dtype)

    @property
    def quantization(self) -> QuantizationInfo | None:
        whole = getattr(self.parent, "quantization", None)
        return quantization_of_box(whole, self.coords, self.shape)

    @property
    def info(self) -> SubTensorInfo:
        return SubTensorInfo(info_of(self.parent), self.shape, self.coords)

    def read(self) -> Any:
        """The values inside the view."""
        parts = unpack("view", self)
        return with_quantization(parts.dense(), parts.quantization)

    @entry_point
    def write(self, values: Any) -> Any:
        """The parent with `values`, which broadcast to the view's shape, inside the view.

        A quantized view takes a `QTensor` of the same quantization, or stored integers.
        """
        view, given = unpack("view", self), unpack("values", values)
        if given.quantization not in (None, view.quantization):
            raise ValidationError(
                f"values have {given.quantization}, but the view has {view.quantization}"
            )
        try:
            fits = jnp.broadcast_shapes(given.shape, view.shape) == view.shape
        except ValueError:
            fits = False
        if not fits:
            raise ValidationError(
                f"values of shape {given.shape} do not fit a view of {view.shape}"
            )
        if jnp.issubdtype(given.dtype, jnp.inexact) and not jnp.issubdtype(view.dtype, jnp.inexact):
            raise ValidationError(
                f"values are {given.dtype}, but the view holds {view.dtype}; convert them first"
            )
        update = jnp.broadcast_to(given.dense().astype(view.dtype), view.shape)
        return view.as_parent(self._cutout.write(view.array, update))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a SubTensor is not an array; its read() gives the values")

    def tree_flatten(self) -> tuple[tuple[Any], Cutout]:
        return (self.parent,), self._cutout

    @classmethod
    def tree_unflatten(cls, cutout: Cutout, children: tuple[Any]) -> SubTensor:
        return cls(children[0], cutout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled the cutout as `_window`."""
        vars(self).update(
            {"_cutout" if name == "_window" else name: x for name, x in state.items()}
        )


@entry_point
def sub_tensor(parent: Any, coords: Sequence[int], shape: Sequence[int]) -> SubTensor:
    """The view of `shape` at `coords` in an array, a `QTensor` or another view.

    A view is a value and keeps the parent it was made from. A view of a view has the same parent.
    """
    parts = unpack("parent", parent)
    start, sizes = integers("coords", coords), dimensions("shape", shape)
    Cutout.inside(parts.shape, start, sizes)
    start = tuple(a + b for a, b in zip(parts.coords, start, strict=True))
    return SubTensor(parts.as_parent(parts.array), Cutout.inside(parts.array.shape, start, sizes))


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A tensor argument as operators see it: an array, with its cutout and quantization if any."""

    array: jax.Array  # for a view, the whole parent
    cutout: Cutout | None = None
    parent_quantization: QuantizationInfo | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cutout.shape(self.array.shape) if self.cutout else self.array.shape

    @property
    def coords(self) -> tuple[int, ...]:
        return self.cutout.coords(self.array.shape) if self.cutout else (0,) * self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def quantization(self) -> QuantizationInfo | None:
        return quantization_of_box(self.parent_quantization, self.coords, self.shape)

    def dense(self) -> jax.Array:
        """The stored values as an array of their own. A view is copied out of its parent."""
        return self.cutout.read(self.array) if self.cutout else self.array

    def as_parent(self, array: jax.Array) -> Tensor:
        """Gives `array`, a new value of the whole parent, the parent's quantization."""
        return with_quantization(array, self.parent_quantization)

    def require_room_for(self, result: Shaped) -> None:
        """Refuses to be the `out=` of a result with another shape or dtype."""
        if (self.shape, self.dtype) != (result.shape, result.dtype):
            raise ValidationError(
                f"out is {self.dtype}{list(self.shape)}, but the result is "
                f"{result.dtype}{list(result.shape)}"
            )


def unpack(name: str, value: object) -> Parts:
    """Takes apart a `SubTensor`, a `QTensor`, or anything that `jnp.asarray` accepts."""
    if isinstance(value, Parts):
        return value
    if isinstance(value, SubTensor):
        parent = unpack(name, value.parent)
        # Mapping over a view changes its parent's shape, so check again.
        cutout = Cutout.inside(parent.shape, value.coords, value.shape)
        return Parts(parent.array, cutout if cutout.rank else None, parent.quantization)
    if isinstance(value, QTensor):
        array = as_array(name, value.values)
        if array.dtype != value.dtype:
            raise ValidationError(f"{name} holds {array.dtype}, but is quantized as {value.dtype}")
        return Parts(array, None, fit_to_shape(value.quantization, array.shape))
    return Parts(as_array(name, value))


def as_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array):
        try:
            value = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValidationError(
                f"{name} must be an array, a QTensor or a SubTensor; "
                f"got {type(value).__name__} ({error})"
            ) from None
    if jnp.issubdtype(value.dtype, jax.dtypes.extended):
        raise ValidationError(f"{name} must hold numbers or booleans, got {value.dtype}")
    return value


def with_quantization(values: jax.Array, quantization: QuantizationInfo | None) -> Tensor:
    return values if quantization is None else QTensor(values, quantization)


def info_of(tensor: Shaped, layout: str | None = None) -> TensorInfo:
    quantization = getattr(tensor, "quantization", None)
    return TensorInfo(tensor.shape, tensor.dtype, layout=layout, quantization=quantization)
