"""ACL's `validate`: asks an operator's shape rule about a configuration without raising."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from acl_jax.errors import BackendError, ValidationError
from acl_jax.tensor.info import SubTensorInfo, TensorInfo
from acl_jax.tensor.quantization import QTensor
from acl_jax.tensor.view import SubTensor, info_of, sub_tensor

_DESCRIPTIONS = (TensorInfo, SubTensorInfo, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Status:
    """The answer of `validate`. Truthy when valid; `output` then describes the result."""

    message: str = ""
    output: Any = None

    def __bool__(self) -> bool:
        return not self.message


def validate(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Status:
    """Whether `op(*args, **kwargs)` would run, and a `TensorInfo` for each of its results.

    A `TensorInfo`, `SubTensorInfo` or `jax.ShapeDtypeStruct` may stand for any array. The first
    argument's layout, if it has one, is the default for `layout`. Nothing is computed.
    """
    if not callable(op):
        raise TypeError(f"validate: op must be an operator such as acl.pad, got {op!r}")
    described_layout = getattr(args[0], "layout", None) if args else None
    if isinstance(described_layout, str) and "layout" in inspect.signature(op).parameters:
        kwargs.setdefault("layout", described_layout)

    leaves, structure = jax.tree.flatten((args, kwargs))
    described = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _DESCRIPTIONS)]

    def call(*arrays: Any) -> Any:
        given = {i: _rebuild(leaves[i], a) for i, a in zip(described, arrays, strict=True)}
        positional, keywords = jax.tree.unflatten(
            structure, [given.get(i, x) for i, x in enumerate(leaves)]
        )
        return op(*positional, **keywords)

    try:
        results = jax.eval_shape(call, *[_storage(leaves[i]) for i in described])
    except (ValidationError, BackendError) as error:
        return Status(str(error))
    layout = kwargs.get("layout")
    return Status(
        output=jax.tree.map(
            lambda x: x.info if isinstance(x, SubTensor) else info_of(x, layout),
            results,
            is_leaf=lambda x: isinstance(x, (QTensor, SubTensor)),
        )
    )


def _storage(description: Any) -> jax.ShapeDtypeStruct:
    if isinstance(description, SubTensorInfo):
        return _storage(description.parent)
    if getattr(description, "num_channels", 1) != 1:
        raise ValidationError(
            f"operators take one channel per element, got num_channels={description.num_channels}; "
            "describe the channels as an axis"
        )
    return jax.ShapeDtypeStruct(description.shape, description.dtype)


def _rebuild(description: Any, array: jax.Array) -> Any:
    if isinstance(description, SubTensorInfo):
        parent = _rebuild(description.parent, array)
        return sub_tensor(parent, description.coords, description.shape)
    quantization = getattr(description, "quantization", None)
    return array if quantization is None else QTensor(array, quantization)
