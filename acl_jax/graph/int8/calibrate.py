"""`calibrate`: measures the ranges of a model's tensors, for running it in int8."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from acl_jax.core.fallbacks import Fallbacks
from acl_jax.errors import ValidationError
from acl_jax.graph.accelerate import Settings, require_callable, settings_of
from acl_jax.graph.int8.calibration import VERSION, Calibration, LayerRecord, round_as_stored
from acl_jax.graph.int8.judging import Judge
from acl_jax.graph.int8.model import Model, activation_name
from acl_jax.graph.int8.observation import Observation, Observer, layer_errors, make_observer
from acl_jax.graph.tracing import is_array
from acl_jax.tensor.arguments import entry_point, flag, is_traced

_PROGRESS = "calibrate: batch {n_fmt} of {total_fmt}, {elapsed}"
_BLAMING = "calibrate: layer {n_fmt} of {total_fmt}, {elapsed}"
_OBSERVERS_KEPT = 2  # each holds packed weights; two serve a full batch and a short one


@entry_point
def calibrate(
    fn: Callable[..., Any],
    batches: Iterable[Any],
    *,
    progress: bool = True,
    max_error: float = 0.15,
) -> Calibration:
    """Measures `fn` on typical inputs, so that `accelerate(fn, calibration=...)` can run in int8.

    `fn` closes over its weights. Each batch is a tuple of its arguments, or its only argument.
    Batches are read once and not kept, and may differ in size. `progress` goes to standard error.

    The result's `error` is what int8 does to the result of `fn` on the last batch. The layers that
    cause most of it stay in float until it is at most `max_error`. If all have to, that warns.
    """
    require_callable(fn)
    if (
        not isinstance(batches, Iterable)
        or isinstance(batches, (str, Mapping))
        or is_array(batches)
    ):
        raise ValidationError(
            "batches must be an iterable of argument tuples, such as [(images,)]; "
            f"got {type(batches).__name__}"
        )
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real) or not max_error >= 0:
        raise ValidationError(f"max_error must be a fraction such as 0.15; got {max_error!r}")
    stream = _Stream(settings_of(fn))
    is_quiet = not flag("progress", progress)
    with tqdm(batches, bar_format=_PROGRESS, mininterval=1, disable=is_quiet) as counted:
        for batch in counted:
            stream.add(tuple(batch) if type(batch) in (tuple, list) else (batch,))
    blaming = functools.partial(tqdm, bar_format=_BLAMING, mininterval=1, disable=is_quiet)
    calibration = stream.calibration(max_error, blaming)
    if len(calibration.choices.in_float) == len(calibration.layers):
        message = f"no layer can run in int8 within max_error={max_error}, so all stay in float"
        Fallbacks().warn("max_error", message)
    return calibration


class _Stream:
    def __init__(self, settings: Settings) -> None:
        self.batches = 0
        self._settings = settings
        self._observers: list[tuple[Any, Model, Observer]] = []
        self._totals: dict[str, Observation] = {}
        self._unsteady: set[str] = set()  # layers into which some batch size fuses more
        self._latest: tuple[Model, list[Any]] | None = None

    def add(self, arguments: tuple[Any, ...]) -> None:
        self.batches += 1
        arrays = list(filter(is_array, jax.tree.leaves(arguments)))
        if is_traced(arrays) or any(isinstance(a, jax.ShapeDtypeStruct) for a in arrays):
            raise ValidationError("batches must hold real values; call calibrate outside jax.jit")
        if not arrays:
            kinds = ", ".join(type(argument).__name__ for argument in arguments)
            raise ValidationError(f"batch {self.batches} has no NumPy or JAX array; got ({kinds})")
        if not any(array.size for array in arrays):
            return
        model, observe = self._observer(arguments)
        observed = observe(arrays)
        for name in model.layers:
            if not all(summary.is_finite() for summary in observed[name].tensors.values()):
                raise ValidationError(
                    f"batch {self.batches} gives NaN or infinity at {name}; "
                    "check that batch and the weights"
                )
            total = self._totals.get(name)
            self._totals[name] = total.merge(observed[name]) if total else observed[name]
        self._latest = model, arrays

    def _observer(self, arguments: tuple[Any, ...]) -> tuple[Model, Observer]:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, [jax.typeof(leaf) if is_array(leaf) else leaf for leaf in leaves]
        for known_key, model, observe in self._observers:
            if known_key == key:
                return model, observe
        model = Model.of(self._settings.trace(arguments, {}).graph())
        if self._latest and model.fingerprint() != self._latest[0].fingerprint():
            raise ValidationError(
                f"batch {self.batches} runs other layers than the batches before it; "
                "calibrate each variant of the model separately"
            )
        if self._latest:
            self._unsteady |= model.layers_ending_otherwise(self._latest[0])
        observe = make_observer(model, self._settings.choice())
        self._observers = [(key, model, observe), *self._observers][:_OBSERVERS_KEPT]
        return model, observe

    def calibration(
        self, max_error: float, progress: Callable[[Collection[str]], Iterable[str]]
    ) -> Calibration:
        if self._latest is None:
            raise ValidationError("batches is empty; give at least one batch of typical inputs")
        self._observers.clear()
        model, arrays = self._latest
        records = {name: _record(model, name, self._totals[name]) for name in model.layers}
        records |= {name: records[name].without_result() for name in self._unsteady}
        backend = self._settings.choice()
        choices, whole = Judge(model, records, arrays, backend).choose(max_error, progress)
        for name, error in layer_errors(model, records, choices, arrays, backend).items():
            records[name] = dataclasses.replace(records[name], error=round_as_stored(error)[0])
        scopes = tuple(str(model.layers[name].origin.scope) for name in sorted(records))
        later = VERSION, round_as_stored(whole)[0], choices, scopes
        return Calibration(model.fingerprint(), self.batches, records, *later)


def _record(model: Model, name: str, seen: Observation) -> LayerRecord:
    node = model.layers[name]
    output, sums = seen.tensors.get("output"), seen.tensors.get("before_activation")
    return LayerRecord(
        model.signatures[name].numbers(),
        seen.tensors["input"].range(),
        round_as_stored(np.divide(seen.tap_sums, seen.pixels)),
        activation_name(node),
        node.inputs[3] is not None,
        output.range() if output else None,
        sums.extremes() if sums else None,
    )
