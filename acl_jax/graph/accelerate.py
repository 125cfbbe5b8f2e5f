"""`accelerate`: traces a function, rewrites its graph to use our kernels, and runs that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from acl_jax.core.backend import (
    choose,
    default_platform,
    has_regions,
    is_for_cpu,
    parse_precision,
    use_choice,
)
from acl_jax.core.choice import Choice
from acl_jax.core.fallbacks import Fallbacks
from acl_jax.errors import ValidationError
from acl_jax.graph.fallbacks import warn_of_convolutions_left
from acl_jax.graph.int8.calibration import Calibration
from acl_jax.graph.int8.gates import fuse_gates
from acl_jax.graph.int8.rewrite import parse_keep_float, rewrite_in_int8
from acl_jax.graph.layers import has_layers
from acl_jax.graph.mapping import find_mapped, run_members
from acl_jax.graph.nnx import with_modules
from acl_jax.graph.nodes import Graph
from acl_jax.graph.pipeline import join_cpu_layers, place, rewrite_in_floats
from acl_jax.graph.tracing import Traced, trace
from acl_jax.regions.steps import Request
from acl_jax.tensor.arguments import entry_point, one_of

_STORAGES = ("float32", "float16")
_KERAS_LOOPS = ("predict", "evaluate", "fit", "predict_on_batch", "test_on_batch", "train_on_batch")
_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `accelerate` was given."""

    fn: Callable[..., Any]
    backend: str | None = None
    calibration: Calibration | None = None
    keep_float: frozenset[str] = frozenset()
    storage: str = "float32"
    precision: str = "float32"
    fallbacks: Fallbacks = dataclasses.field(default_factory=Fallbacks)

    def choice(self) -> Choice:
        choice = choose(self.backend)
        if choice.name == "auto" and default_platform() == "opencl":
            choice = choose("opencl")  # so that weights are packed while they are still constants
        permitted = choice.precision if self.precision == "float32" else self.precision
        return choice.lenient()._replace(fallbacks=self.fallbacks, precision=permitted)

    def request(self) -> Request:
        choice = self.choice()
        if self.storage != "float32" and not has_regions(choice):
            raise ValidationError(
                f'storage="{self.storage}" is for backend="opencl", but the back end is '
                f"{choice.name}. Elsewhere, give the model itself that dtype"
            )
        return Request(choice, self.storage)

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        choice = self.choice()
        is_own = self.backend or choice.is_named or choice.precision
        with use_choice(choice) if is_own else contextlib.nullcontext():
            return trace(self.fn, args, kwargs)

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        traced = dataclasses.replace(self, fn=fn).trace(args, kwargs)
        choice = self.choice()
        may_unroll = is_for_cpu(choice) and not self.calibration
        if may_unroll and (results := run_members(traced, self.run)) is not None:
            return traced.finish(results)
        if traced.has_fixed_shapes():
            graph = self.graph(traced)
            warn_of_convolutions_left(graph, choice)
            if has_layers(graph):
                return traced.finish(join_cpu_layers(graph, choice).run(traced.arrays, choice))
        elif self.calibration:
            raise ValidationError("accelerate: int8 needs fixed shapes, but these are symbolic")
        else:
            choice.warn_of_fallback("the whole function", "xla", "its shapes are symbolic")
        return traced.finish(jaxpr_as_fun(traced.jaxpr)(*traced.arrays))

    def graph(self, traced: Traced) -> Graph:
        request = self.request()
        if self.calibration:
            graph = rewrite_in_int8(traced.graph(), self.calibration, self.keep_float)
            return place(fuse_gates(graph) if is_for_cpu(request.backend) else graph, request)
        read = traced.graph()
        mapped = find_mapped(read, traced.arrays)
        return place(rewrite_in_floats(read, request.backend, mapped), request)


_accelerated: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()


@entry_point
def accelerate(
    fn: Callable[_P, _R],
    *,
    backend: str | None = None,
    calibration: Calibration | None = None,
    keep_float: str | Iterable[str] = (),
    storage: str = "float32",
    precision: str = "float32",
) -> Callable[_P, _R]:
    """`fn`, with its convolutions, dense layers, pooling, resizing and padding on our kernels.

    The result takes the same arguments and has the same derivatives; wrap it in `jax.jit`. Array
    arguments are traced and all others are static. Weights that `fn` closes over are folded and
    packed once per compilation. Whatever is not recognized is left to XLA: `explain` shows which
    is which. A `backend` that leaves work to another gives one `FallbackWarning` for each cause.

    `precision` permits products in `"bfloat16"`, or as three of those in `"bfloat16_3x"`, where the
    CPU is faster so. Sums, arguments and results stay as they are, and so does a layer that says
    `Precision.HIGHEST`. A model whose arrays are bfloat16 needs no permission.

    With a `calibration` from `calibrate`, layers run in int8 and have no derivatives. Those that
    `keep_float` gives, by the names or scopes that `explain` shows or by globs, stay in float32.

    On `opencl`, under `jax.jit`, the layers and what lies between them run as one call to the
    device. There, `storage="float16"` halves the weights and the tensors between layers; arithmetic
    stays float32, and arguments and results keep their dtypes.
    """
    require_callable(fn)
    kept = parse_keep_float(calibration, keep_float)
    if calibration and (earlier := _find_settings(fn)):  # `calibrate` looked inside it too
        fn, backend = earlier.fn, backend or earlier.backend
    settings = Settings(
        fn,
        backend,
        calibration,
        kept,
        one_of("storage", storage, _STORAGES),
        parse_precision(precision),
    )
    # A bad name is refused now. The ambient back end may yet change.
    settings.request() if backend else settings.choice()

    @functools.wraps(fn, updated=())
    def fast(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        return with_modules(settings.run, fn, args, kwargs)

    if not jax.tree_util.all_leaves([fn]):
        del fast.__wrapped__  # Equinox warns about a wrapped module
    _accelerated[fast] = settings
    return fast


def require_callable(fn: Any) -> None:
    if not callable(fn):
        raise ValidationError(
            f"fn must be a function, such as lambda x: model.apply(variables, x); "
            f"got {type(fn).__name__}"
        )
    keras, method = sys.modules.get("keras"), getattr(fn, "__name__", "")
    if keras and method in _KERAS_LOOPS and isinstance(getattr(fn, "__self__", None), keras.Model):
        raise ValidationError(
            f"Keras's {method} is a Python loop, which cannot be traced; "
            f"call acl.accelerate_keras(model), and then model.{method} as before"
        )


def settings_of(fn: Callable[..., Any]) -> Settings:
    """The settings of a function that `accelerate` returned, even under `jit`; else defaults."""
    return _find_settings(fn) or Settings(_without_jit(fn))


def is_accelerated(fn: Callable[..., Any]) -> bool:
    return _find_settings(fn) is not None


def _find_settings(fn: Any) -> Settings | None:
    inner = _without_jit(fn)
    return _accelerated.get(inner) if inspect.isfunction(inner) else None  # others may not hash


def _without_jit(fn: Any) -> Any:
    while isinstance(fn, jax.stages.Wrapped) and hasattr(fn, "__wrapped__"):
        fn = fn.__wrapped__
    return fn
