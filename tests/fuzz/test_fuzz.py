"""A short slice of `make fuzz`, and random damage to each kind of stored file."""

import contextlib
import json

import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import binaries, tuning_cache
from tests.conftest import GPU, ISAS, ON_CUDA, require
from tests.fuzz.cases import FAMILIES
from tests.fuzz.trial import Trial
from tests.support.calibration import VERSION_1

_STRANGERS = None, True, 0, -1, 1e308, 10**400, float("nan"), float("inf"), "", "x", [], [[]], {}


def faults(seed, indices, backends):
    outcomes = [(i, *each) for i in indices for each in Trial(seed, i).check(backends)]
    assert len(outcomes) >= len(indices) // 2
    return [outcome for outcome in outcomes if outcome[2]]


@pytest.mark.skipif(ON_CUDA, reason="arrays are on the GPU")
def test_random_calls_agree_on_every_instruction_set():
    assert faults(0, range(2 * len(FAMILIES)), ISAS) == []


def test_random_calls_agree_on_the_gpu(gpu):
    assert faults(0, range(5), [require(GPU)]) == []


def with_damaged_bytes(data, rng):
    start, other = rng.integers(len(data), size=2)
    replacement = [b"", rng.bytes(1), rng.bytes(9), data[other : other + 30]][rng.integers(4)]
    return data[:start] + replacement + data[start + rng.choice([0, 1, 1, 30, len(data)]) :]


def with_a_stranger(value, rng):
    """The JSON value, with one of its parts left out or replaced."""
    if not (isinstance(value, (dict, list)) and value) or rng.random() < 0.15:
        return _STRANGERS[rng.integers(len(_STRANGERS))]
    value = value.copy()
    key = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    value[key] = with_a_stranger(value[key], rng)
    if rng.random() < 0.05:
        del value[key]
    return value


def damaged_json(data, count=1000):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield with_damaged_bytes(data, rng)
        yield json.dumps(with_a_stranger(json.loads(data), rng)).encode()


def test_a_damaged_calibration_is_refused_or_means_the_same(tmp_path):
    intact, path = acl.Calibration.load(VERSION_1), tmp_path / "model.json"
    for data in damaged_json(VERSION_1.read_bytes()):
        path.write_bytes(data)
        with contextlib.suppress(acl.ValidationError):
            assert acl.Calibration.load(path) == intact


def test_a_damaged_tuning_file_is_refused_or_holds_only_text():
    winners = {"a device": {"pad": {"group": "64"}, "conv2d": {"cut": "4x8", "group": "32"}}}
    for data in damaged_json(json.dumps({"version": 1, "devices": winners}).encode()):
        with contextlib.suppress(ValueError):
            calls = [
                call for device in tuning_cache.parse(data).values() for call in device.values()
            ]
            assert all(isinstance(winner, str) for call in calls for winner in call.values())


def test_a_damaged_program_never_reaches_the_driver(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "program.bin"
    binaries.write(path, binary := rng.bytes(100))
    intact = path.read_bytes()
    for data in intact, *(with_damaged_bytes(intact, rng) for _ in range(500)):
        path.write_bytes(data)
        assert binaries.read(path) == (binary if data == intact else None)
