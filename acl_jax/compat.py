"""Every check of JAX's version, and every use of a private JAX name.

This is imported first, and refuses an old jaxlib before anything trips over a missing name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jaxlib

from acl_jax.errors import BackendError

if TYPE_CHECKING:
    from jax import Array
    from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

AnyJaxpr: TypeAlias = "Jaxpr | ClosedJaxpr"  # newer JAX has one class for both

OLDEST_JAXLIB = "0.10.2"  # JAX itself refuses a jaxlib that is newer than it


def require_jaxlib(oldest: str) -> None:
    """XLA refuses handlers built with newer headers than its own, but only when they are called."""
    if _release(jaxlib.__version__) < _release(oldest):
        raise BackendError(
            f"this build of acl_jax needs jaxlib {oldest} or newer, but {jaxlib.__version__} is "
            f"installed; run: pip install --upgrade 'jax>={oldest}'"
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


require_jaxlib(OLDEST_JAXLIB)


def require_devices_while_lowering(primitive: Primitive) -> None:
    """`custom_partitioning` inside a lowering rule needs the devices, and has no public request."""
    from jax._src import dispatch

    dispatch.prim_requires_devices_during_lowering.add(primitive)


def cache_weakly(parameter_type: type) -> None:
    """JAX's cache of shape rules would keep such a parameter alive, and the weights in it."""
    from jax._src import util

    util.weakref_cache_key_types.add(parameter_type)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def register_dead_code_rule(primitive: Primitive, rule: Callable[[Any, Any], Any]) -> None:
    """`rule` takes the used results and the equation. Newer JAX passes more between the two."""
    from jax.interpreters import partial_eval

    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


@dataclasses.dataclass
class Checker:
    """`checkify` at one equation. Checks are added to `error`."""

    context: Sequence[object]  # what newer JAX passes before the error
    error: object
    enabled: frozenset[type]

    @property
    def is_automatic(self) -> bool:
        """Whether equations are checked, and not only the user's calls of `check`."""
        return not self.enabled.isdisjoint(_checkify().automatic_checks)

    @property
    def wants_nans(self) -> bool:
        return not self.enabled.isdisjoint(_checkify().nan_checks)

    def can_make_nans(self, primitive: Primitive) -> bool:
        return primitive in _checkify().nan_primitives

    def check_nans(self, culprit: Primitive, arrays: Sequence[Array]) -> None:
        for array in arrays:
            checked = [array] if culprit.multiple_results else array
            state = *self.context, self.error, self.enabled
            self.error = _checkify().check_nans(culprit, *state, checked)

    def run(self, jaxpr: ClosedJaxpr, arrays: Sequence[Array]) -> list[Array]:
        """The jaxpr's results, with each of its equations checked."""
        state = *self.context, jaxpr, self.enabled, self.error
        self.error, results = _checkify().checkify_jaxpr(*state, *arrays)
        return list(results)


def register_checkify_rule(primitive: Primitive, rule: Callable[..., Sequence[Array]]) -> None:
    """`rule` takes a `Checker`, the operands and the parameters, and returns the results."""

    def adapt(*args: Any, **params: Any) -> tuple[object, Sequence[Array]]:
        start = 0 if isinstance(args[0], _checkify().Error) else 1
        checker = Checker(args[:start], args[start], frozenset(args[start + 1]))
        results = rule(checker, *args[start + 2 :], **params)
        return checker.error, results

    _checkify().error_checks[primitive] = adapt


def _checkify() -> Any:
    from jax._src import checkify

    return checkify


def register_expansion(primitive: Primitive) -> None:
    """Lets JAX expand its high-level primitives in the parameter `jaxpr`, as it must to lower."""
    from jax._src.interpreters import partial_eval

    def expand(*args: Array, jaxpr: ClosedJaxpr, **params: object) -> Sequence[Array]:
        return primitive.bind(*args, jaxpr=partial_eval.lower_jaxpr2(jaxpr), **params)

    vars(primitive)["to_lojax"] = expand


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A closed or open jaxpr, as an open one and its constants."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, getattr(jaxpr, "consts", ())


def close_like(closed: ClosedJaxpr, model: AnyJaxpr) -> AnyJaxpr:
    """A jaxpr without constants, open or closed as `model` is."""
    return closed if hasattr(model, "consts") else closed.jaxpr


def look_inside(array: Any) -> tuple[Any, int | None] | None:
    """What a tracer of `vmap` or of a derivative wraps, and its mapped axis if it has one."""
    from jax._src.interpreters import ad, batching

    if isinstance(array, batching.BatchTracer):
        return array.val, array.batch_dim
    return (array.primal, None) if isinstance(array, (ad.JVPTracer, ad.LinearizeTracer)) else None


def look_inside_innermost_vmap(array: Any) -> tuple[Any, int | None] | None:
    """`look_inside`, only for a tracer of a `vmap` that is the innermost transformation."""
    from jax._src import core
    from jax._src.interpreters import batching

    is_innermost = isinstance(array, batching.BatchTracer) and array._trace is core.trace_ctx.trace
    return look_inside(array) if is_innermost else None


def map_like(tracer: Any, stack: Any) -> Any:
    """A tracer of the same `vmap` as `tracer`, which maps the first axis of `stack`."""
    return type(tracer)(tracer._trace, stack, 0)


def is_plain_jit(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` equation asks for no sharding, layout or compiler option."""
    names = "in_shardings", "out_shardings", "in_layouts", "out_layouts"
    entries = [entry for name in names for entry in params[name]]
    is_unplaced = all(entry is None or repr(entry) == "UnspecifiedValue" for entry in entries)
    return is_unplaced and not params["compiler_options_kvs"]


@contextlib.contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise BackendError(
            f"the OpenCL device does not work with jaxlib {jaxlib.__version__} ({error}); "
            'upgrade acl_jax, or use backend="opencl", which does'
        ) from None


@_private_names()
def register_platform(name: str, library: str, prepare: Callable[[], None]) -> None:
    """Registers a PJRT plugin that is never the default. `prepare` runs before it is started."""
    from jax._src import compilation_cache, xla_bridge
    from jax._src.interpreters import mlir

    make_client, is_cache_used = xla_bridge.make_pjrt_c_api_client, compilation_cache.is_cache_used

    def start() -> Any:
        prepare()
        return make_client(name)

    mlir._platforms_with_donation.append(name)
    xla_bridge._nonexperimental_plugins.add(name)
    xla_bridge.register_plugin(name, priority=-100, library_path=library, factory=start)
    # JAX lets the first compilation decide for every platform. Ours has a cache of its own.
    compilation_cache.is_cache_used = lambda backend: (
        backend.platform != name and is_cache_used(backend)
    )


@_private_names()
def start_platforms(*names: str) -> None:
    """Adds platforms to a JAX that has started, and leaves its default as it is."""
    from jax._src import xla_bridge

    with xla_bridge._backend_lock:
        for name in names:
            if name not in xla_bridge._backends:
                xla_bridge._backends[name] = xla_bridge._init_backend(name)


@_private_names()
def only_device(compile_options: bytes) -> tuple[int, bytes]:
    """The number of the one device that a program is for, and its serialized assignment."""
    from jax._src.lib import xla_client

    assignment = xla_client.CompileOptions.ParseFromString(compile_options).device_assignment
    if assignment is None:
        return 0, b""
    if assignment.replica_count() * assignment.computation_count() > 1:
        raise BackendError("a program cannot be sharded over several OpenCL devices")
    serialized: bytes = assignment.serialize()
    return serialized[-1], serialized


@_private_names()
def linear_algebra_primitives() -> list[Primitive]:
    from jax._src.lax import linalg
    from jax.extend.core import Primitive

    return [x for x in vars(linalg).values() if isinstance(x, Primitive)]


def portable_lowering(primitive: Primitive) -> Callable[..., Any]:
    """The rule for platforms that have none of their own."""
    from jax._src.interpreters import mlir

    if primitive not in mlir._lowerings:
        raise BackendError(f"{primitive.name} cannot be exported for the OpenCL device")
    return mlir._lowerings[primitive].rule


@_private_names()
def lower_callbacks_with(platform: str, emit: Callable[..., Any]) -> None:
    """`emit(ctx, function, operands, result_avals)` lowers every kind of callback on `platform`."""
    from jax._src import callback, checkify, debugging
    from jax._src.interpreters import mlir

    others, rules = callback.emit_python_callback, mlir._platform_specific_lowerings

    def emit_any(
        ctx: Any, function: Any, token: Any, operands: Any, *avals: Any, **options: Any
    ) -> Any:
        module = ctx.module_context
        if list(module.platforms) != [platform] or module.lowering_parameters.for_export:
            return others(ctx, function, token, operands, *avals, **options)
        return (
            emit(ctx, function, operands, avals[1] if avals[1:] else options["result_avals"]),
            token,
            None,
        )

    for primitive in debugging.debug_callback_p, debugging.debug_print_p, checkify.check_p:
        rules[platform][primitive] = rules["cpu"][primitive]
    vars(callback)["emit_python_callback"] = emit_any
