"""The register of back ends, and the rules that choose one for an operator."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import jax
from jax.extend.backend import backends as jax_backends

from acl_jax.core.call import Call, Operand
from acl_jax.core.choice import PRECISIONS, Choice
from acl_jax.core.fallbacks import Fallbacks
from acl_jax.errors import BackendError, ValidationError
from acl_jax.tensor.arguments import one_of

NO_KERNEL = "it has no kernel for this operator"
Planner = Callable[..., Any]  # takes the call, and whatever else its back end gives it
Refusal = Callable[[Call], str | None]
Packer = Callable[[Call], tuple[Hashable, Any] | None]
_PlannerT = TypeVar("_PlannerT", bound=Planner)


@dataclasses.dataclass(frozen=True)
class Device:
    """Something that can run operators. `backend` is the value of `backend=` that selects it."""

    backend: str
    name: str
    kind: str


@dataclasses.dataclass(frozen=True)
class Implementation:
    """A back end's entry for one operator.

    `views` says which views the kernel reads and writes in place: any, those whose batch axes
    have a single stride, or none. The rest are copied. With `widen`, float16 and bfloat16
    reach the kernel as float32. `why_unsupported` says why a call cannot be run, if it cannot.
    `pack` serves `prepare`: it gives a name for a layout of the weights, and the weights in it.

    On a GPU, `beats_xla` says whether the CUDA kernel measured faster than XLA's for such a call,
    and `float16_storage` lets `storage="float16"` narrow the operator's images and weights. Boxes
    and scores need their precision, so it suits only a first operand that holds features.
    """

    plan: Planner
    why_unsupported: Refusal
    views: Literal["any", "image", "none"]
    widen: bool
    pack: Packer = lambda call: None
    beats_xla: Callable[[Call], bool] = lambda call: False
    float16_storage: bool = False


class Backend(abc.ABC):
    """A set of implementations, and the devices that run them. Making one registers it."""

    # Who runs the operators that are plain `lax`, when this back end is asked for them by keyword:
    # XLA, on the same device; the back end, which is then a `GlueBackend`; or nobody.
    plain_lax: Literal["xla", "region", "none"] = "none"
    runs_mapped: Collection[str] = ()  # the operators that `run_mapped` takes

    def __init__(self, name: str, platform: str) -> None:
        self.name = name
        self.platform = platform  # the JAX platform that the arrays live on
        self.implementations: dict[str, Implementation] = {}
        _BACKENDS[name] = self

    def implements(
        self,
        *operators: str,
        why_unsupported: Refusal = lambda call: None,
        views: Literal["any", "image", "none"] = "image",
        widen: bool = False,
        pack: Packer = lambda call: None,
    ) -> Callable[[_PlannerT], _PlannerT]:
        """Registers the decorated function as the planner of `operators`."""

        def register(plan: _PlannerT) -> _PlannerT:
            self.implementations.update(
                dict.fromkeys(operators, Implementation(plan, why_unsupported, views, widen, pack))
            )
            return plan

        return register

    @abc.abstractmethod
    def devices(self) -> list[Device]:
        """The usable devices. Raises `BackendError`, with the remedy, if there is none."""

    @abc.abstractmethod
    def resolve(self, request: str) -> str:
        """The lasting name of the device that the text after the colon asks for."""

    def why_slower(self, call: Call) -> str | None:
        """Why `auto` should leave to XLA a call that this back end has a kernel for."""
        return None

    def run(self, implementation: Implementation, call: Call) -> Any:
        """Emits the custom call. Runs under a JAX trace, and returns the results."""
        return implementation.plan(call)

    def run_mapped(self, call: Call, mapped: Collection[Operand], members: int) -> list[jax.Array]:
        """Like `run`, for every member of a `vmap` axis at once.

        `call` describes one member, but the arrays of its `mapped` operands hold them all.
        """
        raise NotImplementedError


_BACKENDS: dict[str, Backend] = {}


def backends() -> dict[str, Backend]:
    return dict(_BACKENDS)


# Part of jit's cache key, so a function traced under one back end is not reused under another.
_ambient = jax.make_user_context(default_value=None)


def _parse(text: Any, source: str) -> Choice:
    name, _, request = text.strip().partition(":") if isinstance(text, str) else ("", "", "")
    name = name.lower()
    if name in ("auto", "xla") and not request:
        return Choice(name)
    if name not in _BACKENDS:
        known = ", ".join(["auto", *_BACKENDS, "xla"])
        raise ValidationError(f"{source} must be one of {known}; got {text!r}")
    return Choice(name, _BACKENDS[name].resolve(request))


def choose(keyword: str | Choice | None) -> Choice:
    """The back end for an operator: the keyword, else `use_backend`, else `ACL_JAX_BACKEND`."""
    if isinstance(keyword, Choice):
        return keyword
    if keyword is not None:
        return _parse(keyword, "backend")._replace(strict=True)
    return _ambient.value or _parse(os.environ.get("ACL_JAX_BACKEND") or "auto", "ACL_JAX_BACKEND")


def parse_precision(keyword: object) -> str:
    return one_of("precision", keyword, PRECISIONS, {"highest": "float32"})


def with_precision(backend: str | Choice | None, precision: str | None) -> Choice:
    """The choice that an operator's `backend=` and `precision=` make together."""
    choice = choose(backend)
    return choice if precision is None else choice._replace(precision=parse_precision(precision))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the operators called in this block on a back end, wherever it has them."""
    with use_choice(_parse(name, "use_backend: name")._replace(fallbacks=Fallbacks())):
        yield


def use_choice(choice: Choice) -> contextlib.AbstractContextManager[object]:
    """`use_backend`, for a choice that is already resolved."""
    return _ambient(choice)


def devices() -> list[Device]:
    """Every usable device of every back end. This opens the drivers."""
    found = []
    for backend in _BACKENDS.values():
        with contextlib.suppress(BackendError):
            found += backend.devices()
    return [*found, Device("xla", f"JAX {jax.__version__}", jax.default_backend())]


def default_platform() -> str:
    """Where arrays go unless they are placed, by the name that lowering knows it by."""
    chosen = jax.default_device.value or jax.default_backend()
    platform = str(getattr(chosen, "platform", chosen))
    return "cuda" if platform == "gpu" and "cuda" in jax_backends() else platform


def is_for_cpu(choice: Choice) -> bool:
    return (default_platform() if choice.name == "auto" else choice.name) == "cpu"


class Selection(NamedTuple):
    """The back end, implementation and device that `select` chose for a call."""

    backend: Backend
    implementation: Implementation
    device: str
    keep: Callable[[Any], None] | None = None
    run: Callable[[Implementation, Call], Any] | None = None  # in place of the back end's own


def why_wrong_platform(backend: Backend, platform: str) -> str | None:
    if platform == backend.platform:
        return None
    return f"it needs arrays on a {backend.platform} device, and these are on {platform}"


def why_cannot_run(backend: Backend, call: Call, platform: str) -> str | None:
    implementation = backend.implementations.get(call.name)
    return why_wrong_platform(backend, platform) or (
        implementation.why_unsupported(call) if implementation else NO_KERNEL
    )


def cannot_run(backend: Backend, operator: str, reason: str) -> BackendError:
    return BackendError(
        f"the {backend.name} back end cannot run {operator}: {reason}. "
        'Use backend="auto" or backend="xla"'
    )


def has_regions(choice: Choice) -> bool:
    return choice.name in _BACKENDS and _BACKENDS[choice.name].plain_lax == "region"


def select(choice: Choice, call: Call, platform: str | None = None) -> Selection | None:
    """The implementation that runs `call` on `platform`, or None for the definition in `lax`."""
    if choice.name == "xla":
        return None
    if choice.name != "auto":
        backend = _BACKENDS[choice.name]
        reason = why_cannot_run(backend, call, platform or backend.platform)
        if reason is None:
            return Selection(backend, backend.implementations[call.name], choice.device)
        if choice.strict:
            raise cannot_run(backend, call.name, reason)
    native = _BACKENDS.get(platform or "")
    if native is None or why_cannot_run(native, call, native.platform) or native.why_slower(call):
        return None
    return Selection(native, native.implementations[call.name], native.resolve(""))


def warn_if_elsewhere(choice: Choice, call: Call, platform: str | None = None) -> None:
    """Warns if a back end that the user named will not run `call` on `platform`, or on its own."""
    backend = _BACKENDS[choice.name]
    platform = platform or backend.platform
    if reason := why_cannot_run(backend, call, platform):
        other = select(choice, call, platform)
        choice.warn_of_fallback(call.name, other.backend.name if other else "xla", reason)
