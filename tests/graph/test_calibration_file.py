"""Saving and loading calibrations."""

import json
import os

import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support.calibration import VERSION_1

X = np.sin(np.arange(24, dtype=np.float32)).reshape(6, 4)
W = np.cos(np.arange(16, dtype=np.float32)).reshape(4, 4)


def model(x):
    return jax.nn.silu(x @ W) @ W


@pytest.fixture(scope="module")
def calibration():
    return acl.calibrate(model, [X], progress=False)


@pytest.fixture
def path(calibration, tmp_path):
    calibration.save(path := tmp_path / "model.json")
    return path


def test_a_saved_calibration_loads_equal(calibration, path):
    assert acl.Calibration.load(str(path)) == calibration


def test_a_file_of_version_1_still_runs():
    fast = acl.accelerate(model, calibration=acl.Calibration.load(VERSION_1))
    np.testing.assert_allclose(fast(X), model(X), atol=0.05)


def with_constant_rows(x):
    return jax.nn.relu((x @ W + 0.5) * W[0] + np.tile(W[1], (len(x), 1))) @ W + W[2]


def test_a_released_file_of_a_layer_with_unfused_arithmetic_still_runs():
    calibration = acl.Calibration.load(VERSION_1.with_stem("calibration_v1_rows"))
    fast = acl.accelerate(with_constant_rows, calibration=calibration)
    np.testing.assert_allclose(fast(X[:3]), with_constant_rows(X[:3]), atol=0.05)
    with pytest.raises(acl.ValidationError, match="another model"):
        acl.accelerate(model, calibration=calibration)(X)


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1])), indent=4)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: reversed_keys(text).encode(),
        lambda text: text.replace(":0.0,", ":0,").replace(": 1,", ": 1.0,").encode(),
    ],
)
def test_an_editor_may_save_it_again(calibration, path, resave):
    path.write_bytes(resave(path.read_text()))
    assert acl.Calibration.load(path) == calibration


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:-40], "damaged .*not valid JSON"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"high":', '"high":1', 1), "damaged"),
        (lambda text: text.replace('"batches": 1', '"batches": 2'), "damaged .*checksum"),
        (lambda text: text.replace('"input"', '"in"'), "damaged .*'input' is missing"),
        (lambda text: text.replace('"weights":[', '"weights":[null,'), "other than numbers"),
        (lambda text: text.replace('"shares":', '"shares":null,"x":'), "'shares' cannot be null"),
        (lambda text: text.replace('"version": 2', '"version": "x"'), "damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3, which is newer"),
        (lambda text: "[1]", "is not a calibration"),
    ],
)
def test_a_bad_file_says_what_is_wrong(path, change, message):
    path.write_text(change(path.read_text()))
    with pytest.raises(acl.ValidationError, match=f"model.json .*{message}"):
        acl.Calibration.load(path)


def test_a_failed_save_keeps_the_old_file(calibration, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.json"):
        calibration.save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_a_path_is_not_a_calibration(path):
    with pytest.raises(acl.ValidationError, match=r"Calibration\.load"):
        acl.accelerate(model, calibration=path)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_files_permissions(calibration, path, mode):
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1, 2)
    before = path.stat()
    calibration.save(path)
    after = path.stat()
    assert (after.st_mode & 0o777, after.st_uid, after.st_gid) == (
        mode,
        before.st_uid,
        before.st_gid,
    )


def test_a_new_file_follows_the_umask(calibration, tmp_path):
    previous = os.umask(0o027)
    try:
        calibration.save(tmp_path / "new.json")
    finally:
        os.umask(previous)
    assert (tmp_path / "new.json").stat().st_mode & 0o777 == 0o640


def test_a_file_of_version_1_is_saved_as_it_was(tmp_path):
    calibration = acl.Calibration.load(VERSION_1)
    calibration.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())
    assert calibration.error is None
