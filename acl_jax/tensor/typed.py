"""Tells type checkers that an operator gives an array unless it is given a `QTensor` or a view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, cast, overload

import jax

from acl_jax.tensor.arguments import entry_point
from acl_jax.tensor.quantization import QTensor
from acl_jax.tensor.view import Parts, SubTensor

_P = ParamSpec("_P")


class TensorOperator(Protocol[_P]):
    """An operator whose result is a `jax.Array` unless its input is a `QTensor` or a view."""

    __name__: str

    @overload
    def __call__(
        self, x: QTensor | SubTensor | Parts, *args: _P.args, **kwargs: _P.kwargs
    ) -> Any: ...

    @overload
    def __call__(self, x: object, *args: _P.args, **kwargs: _P.kwargs) -> jax.Array: ...


def tensor_operator(function: Callable[Concatenate[Any, _P], Any]) -> TensorOperator[_P]:
    """`entry_point`, with the overloads of `TensorOperator` for type checkers."""
    return cast(TensorOperator[_P], entry_point(function))
