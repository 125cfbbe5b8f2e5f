"""What users pickled with release 0.1.0 loads as the same thing. `tests/data/pickles` has files."""

import pickle

import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support import ROOT, assert_close, assert_same, run_python

FOLDER = ROOT / "tests/data/pickles"
W = (np.arange(3 * 3 * 4 * 5).reshape(3, 3, 4, 5) % 7 - 3).astype(np.float32)
X = (np.arange(6 * 6 * 4).reshape(1, 6, 6, 4) % 5).astype(np.float32)
STEPS = acl.QuantizationInfo(0.5, 3, "uint8")
INFO = acl.TensorInfo((2, 4, 6, 3), "float32", layout="NHWC").extend_padding(1)
COMPARABLE = {
    "Activation": acl.Activation("leaky_relu", 0.25),
    "Device": acl.Device("cpu:avx2", "x86_64", "cpu"),
    "QuantizationInfo": STEPS,
    "Status": acl.Status(output=acl.TensorInfo((4, 5), "float32")),
    "SubTensorInfo": acl.SubTensorInfo(INFO, (1, 2, 2, 3), (1, 1, 2, 0)),
    "TensorInfo": INFO,
}


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def convolve(x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, W, (1, 1), "SAME", dimension_numbers=numbers)


def test_every_public_class_has_a_pickle():
    classes = {name for name in acl.__all__ if isinstance(getattr(acl, name), type)}
    assert {name for name in classes if type(load(name)) is getattr(acl, name)} == classes


def test_a_moved_module_is_found_before_the_package_is_imported():
    script = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    assert run_python(script, FOLDER / "prepared.pickle").strip() == "Prepared"


@pytest.mark.parametrize("name", COMPARABLE)
def test_descriptions(name):
    assert load(name) == COMPARABLE[name]


def test_functions():
    functions = load("functions")
    assert len(functions) == 38
    assert all(function is getattr(acl, name) for name, function in functions.items())


def test_tensors():
    assert_same(acl.dequantize(load("QTensor")), np.float32([0, 1, 3]))
    assert_same(load("SubTensor").read(), np.float32([[5, 6], [9, 10]]))


def test_a_calibration_still_runs_its_model():
    def model(x):
        return jax.numpy.sin(jax.nn.relu(convolve(x)))

    calibration = load("Calibration")
    assert list(calibration.errors) == ["conv1"]
    fast = acl.accelerate(model, calibration=calibration)
    assert acl.explain(fast, X).layers[0].error == calibration.errors["conv1"]


def test_reports():
    report = load("report")
    assert [(r.name, r.computes, r.shape, r.regions) for r in report.layers] == [
        ("conv1", "conv 3x3 + relu", (1, 6, 6, 5), (1,)),
        ("conv2", "conv 3x3 + relu", (1, 6, 6, 5), (2,)),
    ]
    assert [row.launches for row in report.regions] == [2, 3]
    assert [row.primitive for row in (*report.left, *report.splits)] == ["sort", "sort"]
    assert "it has no kernel for sort" in repr(report)
    assert repr(load("tuning")).startswith("Tuned 1 operators: 2 ms before and 1 ms after.")


def test_prepared_weights():
    options = {"padding": "SAME", "backend": "cpu:portable"}
    assert_close(acl.conv2d(X, load("prepared"), **options), convolve(X))
    x = acl.QTensor(X.astype(np.int8), acl.QuantizationInfo(1.0))
    assert_same(acl.conv2d(x, load("prepared_int8"), **options), convolve(X))
