"""`accelerate_keras`: puts a Keras 3 model's `predict`, `evaluate` and `fit` on our kernels.

All three go through the model's `stateless_call`, which is accelerated with the weights as its
arguments. `predict` also gets a program that closes over them, for as long as they stay the same.
"""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

from acl_jax.core.invocation import overlay
from acl_jax.errors import ValidationError
from acl_jax.graph.accelerate import accelerate
from acl_jax.tensor.arguments import entry_point

_Model = TypeVar("_Model")
_State = tuple[Sequence[Any], Sequence[Any]]  # the trainable weights, and the others
_PATIENCE = 4  # times as many batches as before have to go by until it compiles for weights again


@entry_point
def accelerate_keras(model: _Model, **options: Any) -> _Model:
    """Makes `predict`, `evaluate`, `fit` and their forms for one batch use our kernels.

    It returns the same model, which has to be on Keras's JAX back end. `options` are those of
    `accelerate`, and replace any from an earlier call. The model follows its weights as they
    change, and saves, loads and is copied as a plain one. `model(x)` itself is not accelerated.
    """
    keras: Any = sys.modules.get("keras")  # whoever has a model has imported it
    if keras is None or not isinstance(model, keras.Model):
        raise ValidationError(
            f"model must be a keras.Model, got {type(model).__name__}; "
            "give any other JAX function to acl.accelerate"
        )
    if (name := keras.backend.backend()) != "jax":
        raise ValidationError(
            f"Keras is running on {name}; set KERAS_BACKEND=jax before keras is first imported"
        )
    if options.get("calibration") is not None:
        raise ValidationError(
            "a calibration is for fixed weights; for int8, calibrate and accelerate "
            "lambda x: model(x, training=False)"
        )
    own: Any = model
    methods = _Methods(own, options)
    own.stateless_call = methods.stateless_call
    own.make_predict_function = methods.make_predict_function
    own.train_function = own.test_function = own.predict_function = None
    return model


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    """A state that Keras passes along in place of the trainable weights, and `jit` takes whole."""

    state: _State

    def holds(self, state: _State) -> bool:
        pairs = zip(self.state, state, strict=True)
        return all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in pairs)


class _Methods:
    """What takes the place of two of a model's methods."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._model, self._fast = model, accelerate(self._call, **options)

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        return _with_masks(*self._fast((args, kwargs), _masks_of((args, kwargs))))

    def _call(self, given: Any, masks: Sequence[Any]) -> Any:
        (args, kwargs), plain = _with_masks(given, masks), type(self._model).stateless_call
        if args and isinstance(fixed := args[0], _Fixed):
            outputs, others = plain(self._model, *fixed.state, *args[2:], **kwargs)
            changed = {i: new for i, new in enumerate(others) if new is not fixed.state[1][i]}
            results = outputs, changed
        else:
            results = plain(self._model, *args, **kwargs)
        return results, _masks_of(results)

    def make_predict_function(self, force: bool = False) -> None:
        model, keras = self._model, sys.modules["keras"]
        if model.predict_function is not None and not force:
            return
        is_usual = (
            type(model).predict_step is keras.Model.predict_step
            and model.jit_compile
            and not model.run_eagerly
            and model.steps_per_execution == 1
            and keras.distribution.distribution() is None
        )
        model.predict_function = _Predictor(model) if is_usual else _new_predict_function(model)


def _new_predict_function(model: Any) -> Any:
    """Keras's own, which compiles `stateless_call` when it first runs."""
    kept = model.predict_function
    type(model).make_predict_function(model, force=True)
    made, model.predict_function = model.predict_function, kept
    return made


class _Predictor:
    """Runs one batch. Weights that keep changing are left as arguments for longer and longer."""

    def __init__(self, model: Any) -> None:
        self._model, self._general = model, _new_predict_function(model)
        self._fixed, self._special = _Fixed(((), ())), None
        self._batches = self._wait = 0

    def __call__(self, state: _State, iterator: Iterator[Any]) -> tuple[Any, _State]:
        if not self._fixed.holds(state):
            if self._special is not None:
                self._wait = _PATIENCE * max(self._wait, 1)
            self._special, self._batches = None, 0
        self._batches += 1
        if self._batches <= self._wait:
            outputs, after = self._general(state, iterator)  # which gives new arrays for them all
            self._fixed = _Fixed(after)
            return outputs, after
        if self._special is None:
            self._fixed, self._special = _Fixed(state), _new_predict_function(self._model)
        outputs, (_, changed) = self._special((self._fixed, ()), iterator)
        if changed:  # as by a stateful RNN, or by dropout that is on
            self._wait, self._special = sys.maxsize, None
        return outputs, (state[0], overlay(state[1], list(changed), list(changed.values())))


def _masks_of(tree: Any) -> list[Any]:
    """Keras keeps a mask beside its array, where a trace would lose it."""
    from keras.src.backend.common.masking import get_keras_mask

    return list(map(get_keras_mask, jax.tree.leaves(tree)))


def _with_masks(tree: Any, masks: Sequence[Any]) -> Any:
    from keras.src.backend.common.masking import set_keras_mask

    for array, mask in zip(jax.tree.leaves(tree), masks, strict=True):
        if mask is not None:
            set_keras_mask(array, mask)
    return tree
