"""`calibrate` measures what int8 does to the whole result, and keeps that under `max_error`."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.backends.cpu import backend as cpu_backend
from tests.support import random
from tests.support.calibration import calibrate, error
from tests.support.matrix_units import forcing

X, UNSEEN = random((2, 30, 32)), random((2, 30, 32), seed=9)
WEIGHTS = random((4, 32, 32), seed=1) / 6
LOUD = np.zeros((30, 32), np.float32)
LOUD[7, 3] = 1000


def stream(x):
    """One outlier in a residual stream, as trained transformers have."""
    x = x + LOUD
    for index, w in enumerate(WEIGHTS):
        with jax.named_scope("Net"), jax.named_scope(f"Block_{index}"):
            x = x + jax.nn.standardize(x) @ w
    return jax.nn.standardize(x)


def fragile(x):
    """The second layer's own error is ordinary, but what follows keeps only a small part of it."""
    y = jnp.tanh(x @ WEIGHTS[0])
    y = jnp.sin(y) * 60 @ WEIGHTS[1] - jnp.einsum("...c,cf->...f", y, WEIGHTS[2])
    return jnp.sin(y / 2) @ WEIGHTS[3]


def run(model, calibration, x=UNSEEN, **options):
    fast = jax.jit(acl.accelerate(model, calibration=calibration, **options))
    return error(fast(x), jax.jit(model)(x))


def rows(model, calibration, **options):
    report = acl.explain(acl.accelerate(model, calibration=calibration, **options), X)
    return {row.name: f"{row.computes}; {row.note}" for row in report.layers}


@pytest.fixture(scope="module")
def of_stream():
    return calibrate(stream, [X])


def test_a_residual_stream_stays_in_float(of_stream, family):
    assert run(stream, of_stream, backend=family) < 0.05
    assert all("int8" in rows(stream, of_stream)[name] for name in of_stream.layers)


def test_the_error_is_that_of_the_last_batch(of_stream):
    assert of_stream.error == pytest.approx(run(stream, of_stream, X), rel=0.02)


def test_rows_of_unlike_range_get_their_own(family):
    def model(x):
        return jax.nn.standardize(
            (x * np.logspace(-3, 3, 30, dtype="f")[:, None]) @ WEIGHTS[0], epsilon=0
        )

    calibration = calibrate(model, [X])
    assert rows(model, calibration)["dense1"].startswith("int8 by row")
    assert run(model, calibration, UNSEEN * 50, backend=family) < 0.02
    with pytest.raises(acl.ValidationError, match="no derivative"):
        jax.grad(lambda x: acl.accelerate(model, calibration=calibration)(x).sum())(X)


def test_tiles_finish_rows_as_the_separate_kernel_does(monkeypatch):
    def model(x):
        return jax.nn.gelu(x @ WEIGHTS[0] + 1) @ WEIGHTS[1] + x

    calibration = calibrate(model, [X])
    choices = dataclasses.replace(calibration.choices, by_row=tuple(calibration.layers))
    fast = acl.accelerate(model, calibration=dataclasses.replace(calibration, choices=choices))
    want, kernels, encode = jax.jit(fast)(X), [], cpu_backend.encode_job

    def note(device, launches, *args):
        kernels.extend(launch.kernel for launch in launches)
        return encode(device, launches, *args)

    monkeypatch.setattr(cpu_backend, "encode_job", note)
    with forcing("model"):
        assert np.array_equal(jax.jit(fast)(X), want)
    assert (kernels.count("rows_to_bytes"), kernels.count("finish_rows")) == (2, 0)


def test_the_layers_that_cause_the_error_stay_in_float():
    assert calibrate(fragile, [X], max_error=np.inf).error > 0.1
    calibration = calibrate(fragile, [X], max_error=0.05)
    assert max(calibration.error, run(fragile, calibration)) < 0.05
    kept = [name for name, row in rows(fragile, calibration).items() if "max_error" in row]
    assert kept == ["dense1", "dense2"]


def test_it_warns_if_nothing_is_left_in_int8():
    with pytest.warns(acl.FallbackWarning, match="no layer can run in int8"):
        calibration = calibrate(stream, [X], max_error=1e-5)
    assert run(stream, calibration) < 1e-5


def test_results_that_are_labels_count_by_how_many_change():
    calibration = calibrate(lambda x: (x @ WEIGHTS[0]).argmax(-1), [X])
    assert calibration.error * 60 == pytest.approx(round(calibration.error * 60), abs=1e-3)
    assert calibration.error < 0.1


@pytest.mark.parametrize("bad", [-1, np.nan, "0.1", True, None])
def test_bad_limits(bad):
    with pytest.raises(acl.ValidationError, match="max_error must be"):
        calibrate(stream, [X], max_error=bad)


@pytest.mark.parametrize(
    ("given", "numbers"),
    [("Net/Block_1", [2]), ("Block_[02]", [1, 3]), ("Net", [1, 2, 3, 4]), (["dense[34]"], [3, 4])],
)
def test_keep_float_takes_scopes_and_globs(of_stream, given, numbers):
    kept = [n for n, row in rows(stream, of_stream, keep_float=given).items() if "names it" in row]
    assert kept == [f"dense{number}" for number in numbers]


@pytest.mark.parametrize("given", ["Block", "lock_1", "conv*", ""])
def test_keep_float_must_match_something(of_stream, given):
    with pytest.raises(acl.ValidationError, match="keep_float has"):
        acl.accelerate(stream, calibration=of_stream, keep_float=given)


def test_the_choices_are_stored(of_stream, tmp_path):
    path = tmp_path / "model.json"
    of_stream.save(path)
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields, sort_keys=True, indent=3), "utf-16")
    assert acl.Calibration.load(path) == of_stream
    fields["choices"]["float_results"].pop()
    path.write_text(json.dumps(fields))
    with pytest.raises(acl.ValidationError, match="checksum"):
        acl.Calibration.load(path)


@pytest.mark.parametrize("activation", [jax.nn.relu, lambda x: x])
def test_concatenated_branches_keep_their_own_steps(activation):
    def conv(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    loud, quiet, last = (
        random((3, 3, 3, 8)) * 50,
        random((3, 3, 3, 8), seed=1),
        random((3, 3, 16, 8)),
    )
    last[:, :, :8] /= 50

    def model(x):
        return conv(
            jnp.concatenate([activation(conv(x, loud)), jax.nn.relu(conv(x, quiet))], -1), last
        )

    calibration = calibrate(model, [random((8, 12, 12, 3))], max_error=np.inf)
    assert run(model, calibration, random((2, 12, 12, 3), seed=5)) < 0.04
