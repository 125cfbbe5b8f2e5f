"""The 8-bit operators against ACL's own results, and what they refuse."""

import numpy as np

import acl_jax as acl
from tests import vectors
from tests.vectors import acl_activation, is_float


def is_quantized(case):
    return not is_float(case)


@vectors.cases("convolution", "depthwise_convolution", where=is_quantized)
def test_acl_convolution(case, cpu_backend):
    params = case.params
    op = acl.depthwise_conv2d if "depth_multiplier" in params else acl.conv2d
    got = op(
        *map(case.tensor, ("input", "weights", "bias")),
        stride=params["stride"],
        padding=params["paddings"],
        dilation=params["dilation"],
        activation=acl_activation(params["activation"]),
        layout=case.layout,
        out_quantization=case.quantization("output"),
        backend=cpu_backend,
    )
    case.check(got)


@vectors.cases("fully_connected", where=is_quantized)
def test_acl_fully_connected(case, cpu_backend):
    x, w, bias = map(case.tensor, ("input", "weights", "bias"))
    got = acl.fully_connected(
        acl.QTensor(x.values.reshape(x.shape[0], -1), x.quantization),
        w,
        bias,
        activation=acl_activation(case.params["activation"]),
        out_quantization=case.quantization("output"),
        backend=cpu_backend,
    )
    case.check(got)


def output_stage(case, sums, stage):
    return acl.requantize(
        sums,
        stage["multiplier"],
        stage["shift"],
        bias=case.array("bias"),
        zero_point=stage["offset"],
        dtype=case.array("output").dtype,
        bounds=(stage["min"], stage["max"]),
        stage=stage["type"],
    )


@vectors.cases("gemmlowp")
def test_acl_gemmlowp(case, cpu_backend):
    zero_points = {f"{name}_zero_point": case.quantization(name).zero_point for name in "ab"}
    sums = acl.gemmlowp(case.array("a"), case.array("b"), **zero_points, backend=cpu_backend)
    stage = case.params["output_stage"]
    case.check(output_stage(case, sums, stage) if stage else sums)
    own = acl.gemmlowp(case.tensor("a"), case.tensor("b"), backend=cpu_backend)
    np.testing.assert_array_equal(own, sums)


@vectors.cases("gemmlowp_output_stage")
def test_acl_output_stage(case):
    case.check(output_stage(case, case.array("input"), case.params))


@vectors.cases("activation", where=is_quantized)
def test_acl_activation(case, cpu_backend):
    options = {"out_quantization": case.quantization("output"), "backend": cpu_backend}
    case.check(acl.activation(case.tensor("input"), acl_activation(case.params), **options))


@vectors.cases("softmax", where=is_quantized)
def test_acl_softmax(case):
    result = case.quantization("output")
    case.check(acl.softmax(case.tensor("input"), **case.params, out_quantization=result))


@vectors.verdicts(
    "convolution", "depthwise_convolution", where=lambda v: v.info("input").quantization
)
def test_acl_verdicts(verdict):
    op = acl.depthwise_conv2d if "depth_multiplier" in verdict.params else acl.conv2d
    tensors = map(verdict.info, ("input", "weights", "bias"))
    verdict.check(acl.validate(op, *tensors, out_quantization=verdict.info("output").quantization))
