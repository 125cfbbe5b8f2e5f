"""Reads the results and verdicts recorded from ACL; `data/acl/README.md` describes them."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import acl_jax as acl

FOLDER = Path(__file__).parents[1] / "data" / "acl"
DTYPES = {
    "F16": "float16",
    "F32": "float32",
    "U8": "uint8",
    "S8": "int8",
    "U16": "uint16",
    "S16": "int16",
    "U32": "uint32",
    "S32": "int32",
    "QASYMM8": "uint8",
    "QASYMM8_SIGNED": "int8",
    "QASYMM16": "uint16",
    "QSYMM8": "int8",
    "QSYMM8_PER_CHANNEL": "int8",
    "QSYMM16": "int16",
}


def _entries(file, ops):
    listed = json.loads((FOLDER / file).read_text())
    entries = listed if isinstance(listed, list) else listed["cases"]
    return [entry for entry in entries if entry["op"] in ops]


def _quantization(given, dtype, axis=-1):
    if not given:
        return None
    axis = axis if isinstance(given["scale"], list) else None
    return acl.QuantizationInfo(given["scale"], given.get("zero_point", 0), dtype, axis)


class Case:
    def __init__(self, entry):
        self.entry, self.id = entry, entry["id"]
        self.params, self.layout = entry["params"], entry["layout"]

    def array(self, name):
        with np.load(FOLDER / self.entry["file"]) as arrays:
            return arrays.get(name)

    def quantization(self, name, axis=-1):
        dtype = DTYPES[self.entry["dtypes"].get(name, "F32")]
        return _quantization(self.entry["quantization"].get(name), dtype, axis)

    def tensor(self, name, axis=-1):
        """An input as an operator takes it, or None if ACL was not given it."""
        values, quantization = self.array(name), self.quantization(name, axis)
        return values if quantization is None else acl.QTensor(values, quantization)

    def real(self, stored, name="input"):
        quantization = self.quantization(name)
        if quantization is None or stored is None:
            return stored
        return quantization.scale * (stored - quantization.zero_point)

    def check(self, got, name="output"):
        want = self.array(name)
        if isinstance(got, acl.QTensor):
            assert got.quantization == self.quantization(name)
            got = got.values
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(
            np.asarray(got, np.float64), want.astype(np.float64), **self.entry["tolerance"]
        )


def cases(*ops, where=lambda case: True):
    """Runs a test on every recorded `case` of these operators."""
    chosen = [case for case in map(Case, _entries("index.json", ops)) if where(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.id)


class Verdict:
    def __init__(self, entry):
        self.entry, self.id = entry, entry["id"]
        self.params, self.layout = entry["params"], entry["layout"]

    def info(self, name):
        tensor = self.entry["tensors"].get(name)
        if tensor is None:
            return None
        dtype = DTYPES[tensor["dtype"]]
        quantization = _quantization(tensor.get("quantization"), dtype)
        return acl.TensorInfo(tensor["shape"], dtype, quantization=quantization)

    def check(self, status, well_formed=None):
        """ACL is handed its output, so a call is well formed only if we infer that same output."""
        want = self.info("output")
        accepted = bool(status) and (
            want is None
            or (status.output.shape, status.output.dtype, status.output.quantization)
            == (want.shape, want.dtype, want.quantization)
        )
        expected = self.entry["well_formed"] if well_formed is None else well_formed
        assert accepted == expected, (self.entry["reason"], status)


def verdicts(*ops, where=lambda verdict: True):
    """Runs a test on every recorded `verdict` about these operators."""
    chosen = list(filter(where, map(Verdict, _entries("validate.json", ops))))
    assert chosen
    return pytest.mark.parametrize("verdict", chosen, ids=lambda verdict: verdict.id)


def acl_activation(params):
    return params and acl.Activation(params["function"], params["a"], params["b"])


def convolved(case, everywhere):
    """Each back end's result for one of the convolution cases, in floats or in 8 bits."""
    params = case.params
    op = acl.depthwise_conv2d if "depth_multiplier" in params else acl.conv2d
    layer = functools.partial(
        op,
        stride=params["stride"],
        padding=params["paddings"],
        dilation=params["dilation"],
        activation=acl_activation(params["activation"]),
        layout=case.layout,
        out_quantization=case.quantization("output"),
    )
    return everywhere(layer, *map(case.tensor, ("input", "weights", "bias")))


def is_float(case):
    return not case.entry["quantization"]
