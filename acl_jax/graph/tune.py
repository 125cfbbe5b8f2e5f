"""`tune`: finds the fastest GPU launch settings for a function's operators."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from acl_jax.backends.gpu import tuner, tuning_cache
from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.errors import ValidationError
from acl_jax.graph.accelerate import require_callable, settings_of
from acl_jax.graph.tracing import Arrays
from acl_jax.tensor.arguments import entry_point, flag, one_of


@dataclasses.dataclass(frozen=True)
class TunedOperator:
    name: str
    default_seconds: float
    seconds: float
    candidates: int  # how many were tried
    chosen: Mapping[str, str]  # what differs from the defaults

    def __str__(self) -> str:
        changes = ", ".join(f"{name} {value}" for name, value in self.chosen.items())
        after = f"{self.seconds * 1e6:.0f} us with {changes}" if changes else "is the best"
        return f"{self.name}: {self.default_seconds * 1e6:.0f} us {'-> ' * bool(changes)}{after}"


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found, with one entry for each distinct operator and shape."""

    operators: tuple[TunedOperator, ...]
    path: Path

    def __repr__(self) -> str:
        before = sum(each.default_seconds for each in self.operators)
        after = sum(each.seconds for each in self.operators)
        return (
            f"Tuned {len(self.operators)} operators: {before * 1e3:.3g} ms before and "
            f"{after * 1e3:.3g} ms after. The settings are in {self.path}."
        )


@entry_point
def tune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    mode: str = "normal",
    progress: bool = True,
    **kwargs: Any,
) -> Tuning:
    """Times the GPU launch settings of each operator in `fn(*args)`, and stores the best.

    `fn` is what `accelerate` returned, or any function that calls our operators on `opencl` or
    `cuda`. Only the arguments' shapes are used: candidates run on scratch buffers, and one whose
    result differs from the default's is dropped. `mode` is rapid, normal or exhaustive. With
    `progress`, a line for each operator goes to standard error.

    The winners apply to whatever is compiled afterwards, in any process, for the same device and
    driver. JAX's in-memory caches are cleared, so that jitted functions pick them up.
    """
    require_callable(fn)
    mode, progress = one_of("mode", mode, tuple(tuner.MODES)), flag("progress", progress)
    calls = _planned_calls(fn, Arrays((args, kwargs)))
    if not calls:
        raise ValidationError(
            f"fn runs nothing on a GPU back end (its back end is {settings_of(fn).choice()!r}); "
            'tune what acl.accelerate(fn, backend="opencl") returns'
        )
    found = []
    bar = tqdm(calls.items(), "tune", unit="operator", leave=False, disable=not progress)
    try:
        for number, ((device, signature), (backend, call)) in enumerate(bar, 1):
            best = tuner.search(backend, call, mode)
            tuning_cache.store(device, call, best.chosen)
            name = signature.rpartition(" ")[0]
            found.append(
                TunedOperator(name, best.default_seconds, best.seconds, best.tried, best.chosen)
            )
            if progress:
                bar.write(f"[{number}/{len(calls)}] {found[-1]}", file=sys.stderr)
    finally:
        bar.close()
        jax.clear_caches()
    return Tuning(tuple(found), tuning_cache.path())


def _planned_calls(fn: Callable[..., Any], given: Arrays) -> dict[tuple[str, str], Any]:
    def flat(*arrays: Any) -> Any:
        args, kwargs = given.rebuild(arrays)
        return Arrays(fn(*args, **kwargs)).arrays

    jax.clear_caches()  # an operator that was lowered before would not be planned again
    with tuning_cache.noting() as noted:
        lowered = jax.jit(flat).lower(*given.arrays)
        if "CustomSPMDPartitioning" in lowered.as_text():
            noted.clear()
            lowered.compile()  # shards are planned while compiling
    return {
        (backend.identity(call.device), tuning_cache.signature(call)): (backend, call)
        for backend, call in noted
        if isinstance(backend, GpuBackend)
    }
