"""What `calibrate` learned about a model, and the file that holds it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.storage import write_atomically
from acl_jax.tensor.arguments import entry_point

FORMAT = "acl_jax calibration"
VERSION = 2
_NUMBER = (int, float)


def round_as_stored(values: Any) -> tuple[float, ...]:
    """Rounds to the five digits of the file, so that a saved calibration gives the same bits."""
    return tuple(float(f"{value:.5g}") + 0.0 for value in np.ravel(values).tolist())


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a tensor's 256 steps should span. It always holds zero."""

    low: float
    high: float
    shares: tuple[float, ...] = ()  # the part of it that each channel needs; empty for all of it


@dataclasses.dataclass(frozen=True)
class LayerRecord:
    weights: tuple[float, ...]  # a `Signature`, which tells these weights and biases from others
    input: Range
    input_means: tuple[float, ...]  # of what each tap meets: [height, width, channels, groups]
    activation: str
    has_residual: bool
    output: Range | None  # None if the layer must give floats
    before_activation: Range | None  # for an activation that becomes a table
    error: float = 0.0

    def without_result(self) -> LayerRecord:
        """The record of a layer that must give floats, since its result was not measured."""
        return dataclasses.replace(self, output=None, before_activation=None)


@dataclasses.dataclass(frozen=True)
class Choices:
    """The layers that do not run in the fastest way, because that would cost too much accuracy."""

    float_results: tuple[str, ...] = ()
    by_row: tuple[str, ...] = ()  # which find a range for each row as they run, and give floats
    in_float: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Calibration:
    """The measurements that let `accelerate` run one model in int8. `calibrate` makes them."""

    fingerprint: str
    batches: int
    layers: Mapping[str, LayerRecord] = dataclasses.field(hash=False)
    # Version 1 has none of what follows, and knows fewer of a model's layers.
    version: int = 1
    error: float | None = None  # of the whole model's result: the RMS difference over its spread
    choices: Choices = Choices()
    scopes: tuple[str, ...] = ()  # of the layers, in the order of their sorted names

    @property
    def errors(self) -> dict[str, float]:
        """What int8 costs in each layer alone, as a fraction of its result's RMS. Worst first."""
        worst_first = sorted(self.layers, key=lambda name: -self.layers[name].error)
        return {name: self.layers[name].error for name in worst_first}

    def __repr__(self) -> str:
        worst = ", ".join(f"{name} {error:.1%}" for name, error in list(self.errors.items())[:3])
        whole = "" if self.error is None else f"; error {self.error:.1%}"
        return f"<Calibration of {len(self.layers)} layers{whole}; largest errors: {worst}>"

    @entry_point
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. If that fails, a file that was already there is left as it was."""
        fields = {"format": FORMAT, "version": self.version, "checksum": self._checksum()}
        fields |= {"fingerprint": self.fingerprint, "batches": self.batches} | self._later_fields()
        head = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in fields.items())
        rows = ",\n".join(f'  "{name}": {_json(layer)}' for name, layer in self.layers.items())
        try:
            write_atomically(_path(path), f'{{\n{head} "layers": {{\n{rows}\n }}\n}}\n'.encode())
        except OSError as error:  # which would name the temporary file
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None

    @classmethod
    @entry_point
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        """Reads what `save` wrote. `accelerate` checks that it belongs to the model."""
        data = _path(path).read_bytes()
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise _damage_error(path, f"it is not valid JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValidationError(f'{path} is not a calibration: its "format" is not "{FORMAT}"')
        version = fields.get("version")
        if isinstance(version, _NUMBER) and version > VERSION:
            raise ValidationError(
                f"{path} has format version {version}, which is newer than the {VERSION} that "
                "this acl_jax reads; upgrade acl_jax, or run acl.calibrate again"
            )
        try:
            return cls._parse(fields)
        except KeyError as error:
            raise _damage_error(path, f"{error} is missing") from None
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise _damage_error(path, str(error)) from None

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> Calibration:
        if fields["version"] not in (1, VERSION):
            raise ValueError(f"there is no format version {fields['version']!r}")
        listed = _field(fields, "layers", dict)
        layers = {name: _layer(_field(listed, name, dict)) for name in listed}
        calibration = cls(
            str(fields["fingerprint"]), int(_field(fields, "batches", _NUMBER)), layers
        )
        if fields["version"] > 1:
            chosen = _field(fields, "choices", dict)
            calibration = dataclasses.replace(
                calibration,
                version=VERSION,
                error=float(_field(fields, "error", _NUMBER)),
                choices=Choices(**{key: _texts(chosen, key) for key in vars(Choices())}),
                scopes=_texts(fields, "scopes"),
            )
        if calibration._checksum() != fields["checksum"]:
            raise ValueError("its values do not match its checksum")
        return calibration

    def _checksum(self) -> str:
        """A digest of the values, not of the text, which an editor may lay out differently."""
        layers = sorted((name, _json(layer)) for name, layer in self.layers.items())
        return digest([self.fingerprint, self.batches, layers, *self._later_fields().values()])

    def _later_fields(self) -> dict[str, Any]:
        fields = {"error": self.error, "choices": vars(self.choices), "scopes": self.scopes}
        return fields if self.version > 1 else {}


def digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise ValidationError(f"path must be a string or a Path, got {type(path).__name__}")
    return Path(path)


def _damage_error(path: Any, reason: str) -> ValidationError:
    return ValidationError(f"{path} is damaged ({reason}); restore it, or run acl.calibrate again")


def _json(layer: LayerRecord) -> str:
    return json.dumps(layer, default=vars, separators=(",", ":"))


def _layer(fields: dict[str, Any]) -> LayerRecord:
    return LayerRecord(
        _numbers(fields, "weights"),
        _range(fields, "input"),
        _numbers(fields, "input_means"),
        str(fields["activation"]),
        bool(fields["has_residual"]),
        fields["output"] and _range(fields, "output"),
        fields["before_activation"] and _range(fields, "before_activation"),
        float(_field(fields, "error", _NUMBER)),
    )


def _range(layer: dict[str, Any], key: str) -> Range:
    fields = _field(layer, key, dict)
    low, high = (float(_field(fields, end, _NUMBER)) for end in ("low", "high"))
    return Range(low, high, _numbers(fields, "shares"))


def _numbers(fields: dict[str, Any], key: str) -> tuple[float, ...]:
    if not all(isinstance(value, _NUMBER) for value in _field(fields, key, list)):
        raise ValueError(f"{key!r} holds something other than numbers")
    return round_as_stored(fields[key])


def _texts(fields: dict[str, Any], key: str) -> tuple[str, ...]:
    return tuple(map(str, _field(fields, key, list)))


def _field(fields: dict[str, Any], key: str, kind: Any) -> Any:
    if not isinstance(fields[key], kind):
        raise ValueError(f"{key!r} cannot be {json.dumps(fields[key])[:40]}")
    return fields[key]
