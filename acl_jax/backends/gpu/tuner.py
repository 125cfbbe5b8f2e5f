"""Times one operator's candidates on scratch buffers, and checks each against the default."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.core.call import Call, buffer_types
from acl_jax.core.job import Job
from acl_jax.errors import BackendError

# For each mode: how many of a choice's candidates are tried, and how many passes are made.
MODES = {"rapid": (3, 1), "normal": (10, 1), "exhaustive": (None, 2)}
_WORTH_CHANGING = 0.97  # of the best time so far; smaller gains are noise
_TIMING_SECONDS = 0.005  # spent on repeating a short job
_FEWEST_REPEATS, _MOST_REPEATS = 3, 25
_RANDOM_RUN = 65521  # values; a prime, so that repeats do not line up with an axis
_TOLERANCE = 1e-4  # of the largest result, for sums in another order
_log = logging.getLogger("acl_jax")


class Outcome(NamedTuple):
    chosen: dict[str, str]
    default_seconds: float
    seconds: float
    tried: int


class Bench:
    """One call, with seeded random inputs on its device."""

    def __init__(self, backend: GpuBackend, call: Call) -> None:
        self.backend, self.call = backend, call
        _, arrays = Job.of(call, backend.plan(call, {})[0])
        self._order = [id(array) for array in arrays]
        self._trial = backend.trial(
            call.device, list(map(_scratch, arrays)), buffer_types(call.results)
        )

    def job(self, chosen: Mapping[str, str]) -> Job:
        job, arrays = Job.of(self.call, self.backend.plan(self.call, chosen)[0])
        inputs = dict(zip(map(id, arrays), job.inputs, strict=True))
        return Job(job.launches, [inputs[key] for key in self._order], job.outputs)

    def outputs(self, chosen: Mapping[str, str]) -> list[np.ndarray]:
        return self._trial.outputs(self.job(chosen))

    def seconds(self, chosen: Mapping[str, str]) -> float:
        job = self.job(chosen)
        if not job.launches:
            return 0.0
        rough = self._trial.seconds(job, 1)
        if rough > _TIMING_SECONDS:
            return rough
        repeats = int(_TIMING_SECONDS / (rough + 1e-6))
        return self._trial.seconds(job, max(_FEWEST_REPEATS, min(_MOST_REPEATS, repeats)))


def search(backend: GpuBackend, call: Call, mode: str) -> Outcome:
    """Improves one choice at a time. A choice may bring up further ones."""
    (limit, passes), bench = MODES[mode], Bench(backend, call)
    expected, default = bench.outputs({}), bench.seconds({})
    best = Outcome({}, default, default, 1)
    for _ in range(passes):
        done: set[str] = set()
        while name := next((n for n in _offered(bench, best) if n not in done), None):
            done.add(name)
            candidates = _offered(bench, best)[name][:limit]
            current = best.chosen.get(name, candidates[0])
            for candidate in (each for each in candidates if each != current):
                chosen = best.chosen | {name: candidate}
                seconds = _checked_seconds(bench, chosen, best.seconds * _WORTH_CHANGING, expected)
                if seconds < math.inf:
                    best = best._replace(chosen=chosen, seconds=seconds)
                best = best._replace(tried=best.tried + 1)
    return best


def _offered(bench: Bench, best: Outcome) -> dict[str, list[str]]:
    return bench.backend.plan(bench.call, best.chosen)[1].offered


def _checked_seconds(
    bench: Bench, chosen: Mapping[str, str], to_beat: float, expected: Sequence[np.ndarray]
) -> float:
    """A candidate's time, or infinity if it is too slow, fails or is wrong."""
    try:
        seconds = bench.seconds(chosen)
        if seconds >= to_beat:
            return math.inf
        if all(map(_agrees, bench.outputs(chosen), expected)):
            return seconds
        _log.warning("%s gives another result with %s; not using that", bench.call.name, chosen)
    except BackendError as error:
        _log.info("%s cannot run with %s: %s", bench.call.name, chosen, error)
    return math.inf


def _agrees(got: np.ndarray, want: np.ndarray) -> bool:
    if not jnp.issubdtype(want.dtype, jnp.floating):
        return got.tobytes() == want.tobytes()
    tolerance = max(_TOLERANCE, 2 * float(jnp.finfo(want.dtype).eps))
    got, want = got.astype(np.float32, copy=False), want.astype(np.float32, copy=False)
    largest = np.abs(want).max(initial=0, where=np.isfinite(want))
    return bool(np.allclose(got, want, rtol=0, atol=tolerance * largest, equal_nan=True))


def _scratch(like: jax.Array) -> np.ndarray:
    """Random inputs. They repeat one run, which is quicker than drawing them all."""
    rng, count = np.random.default_rng(like.size), min(like.size, _RANDOM_RUN)
    if jnp.issubdtype(like.dtype, jnp.integer):
        values = rng.integers(0, 100, count)
    else:
        values = rng.uniform(-0.5, 1, count)  # type: ignore[assignment]
    return np.resize(values.astype(like.dtype), like.shape)
