"""TensorInfo, views and quantization."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_same, compiled, random, vectors

G = np.arange(36, dtype=np.float32).reshape(1, 6, 6, 1)


def _after(steps, info):
    for step in steps:
        info = getattr(info, step["call"])(*[step["padding"]] if "padding" in step else [])
    return info


def _check_descriptor(info, expected, coordinates):
    for name in (
        "shape",
        "strides_in_bytes",
        "padding",
        "has_padding",
        "element_size",
        "offset_first_element_in_bytes",
        "total_size",
    ):
        assert np.array_equal(getattr(info, name), expected[name]), name
    assert np.array_equal(info.valid_region, list(expected["valid_region"].values()))
    assert list(map(info.offset_element_in_bytes, coordinates)) == expected.get(
        "offset_element_in_bytes", []
    )


@vectors.cases("tensor_info")
def test_acl_tensor_info(case):
    values = case.array("input")
    info = _after(case.params["steps"], acl.TensorInfo(case.params["shape"], values.dtype))
    _check_descriptor(info, case.entry["expected"], case.params["coordinates"])
    buffer = case.array("allocation").tobytes()
    assert_same(
        np.ndarray(
            info.shape,
            info.dtype,
            buffer,
            info.offset_first_element_in_bytes,
            info.strides_in_bytes,
        ),
        values,
    )


@vectors.cases("sub_tensor")
def test_acl_sub_tensor(case, backend):
    params, parent = case.params, case.tensor("parent")
    info = _after(params["parent_steps"], acl.TensorInfo(parent.shape, parent.dtype))
    info = _after(params["view_steps"], acl.SubTensorInfo(info, params["shape"], params["coords"]))
    _check_descriptor(info.parent, case.entry["expected"]["parent"], [])
    view = acl.sub_tensor(parent, params["coords"], params["shape"])
    if inner := params.get("inner"):
        info, view = acl.SubTensorInfo(info, **inner), acl.sub_tensor(view, **inner)
    _check_descriptor(info, case.entry["expected"]["view"], params["coordinates"])
    case.check(view.read(), "view")

    if params["action"] == "write":
        after = view.write(case.tensor("update"))
    elif params["action"] == "fill_border":
        constant = case.real(params["constant_value"] or 0, "parent")
        after = acl.fill_border(
            view,
            params["border"],
            params["border_mode"],
            constant_values=constant,
            layout="NCHW",
            backend=backend,
        )
    else:
        relu = params["activation"]["function"] == "RELU"
        after = view.write(jnp.maximum(view.read(), 0) if relu else 2 * view.read())
    case.check(after, "parent_after")


@vectors.verdicts("sub_tensor")
def test_acl_verdicts(verdict):
    verdict.check(acl.validate(acl.sub_tensor, verdict.info("parent"), **verdict.params))


def test_infos_are_immutable_values():
    info = acl.TensorInfo((2, 3, 5), "float32", padding=(1, 2))
    assert info.extend_padding(1) == info != info.extend_padding(2)
    assert len({info, acl.TensorInfo([2, 3, 5], jnp.float32, padding=[[1, 1], [2, 2]])}) == 1
    assert (info.offset_element_in_bytes((1, 2, 3)), info.reset_padding().total_size) == (308, 120)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.shape = ()


def test_formats_and_channels():
    rgb = acl.TensorInfo.from_format((4, 5), "rgb888")
    assert (rgb.format, rgb.num_channels, rgb.strides_in_bytes) == ("RGB888", 3, (15, 3))
    assert acl.SubTensorInfo(rgb, (1, 1), (1, 2)).offset_first_element_in_bytes == 21
    assert "one channel per element" in acl.validate(acl.pad, rgb, 1).message
    with pytest.raises(acl.ValidationError, match="several planes"):
        acl.TensorInfo.from_format((4, 4), "NV12")


def test_valid_region():
    info = acl.TensorInfo((4, 5), "uint8").with_valid_region((1, 1), (2, 3))
    assert info.valid_region.anchor == (1, 1)
    assert info.with_shape((6, 6)).valid_region == ((0, 0), (6, 6))
    with pytest.raises(acl.ValidationError, match="outside the parent"):
        info.with_valid_region((3, 0), (2, 5))


def test_extend_parent():
    parent = acl.TensorInfo((2, 4, 4), "float32")
    view = acl.SubTensorInfo(parent, (3, 4, 4), (2, 0, 0), extend_parent=True)
    assert (view.parent.shape, view.offset_first_element_in_bytes) == ((5, 4, 4), 128)
    assert view.with_shape((4, 4, 6)).parent.shape == (6, 4, 6)
    with pytest.raises(acl.ValidationError, match="needs a view that spans that axis"):
        acl.SubTensorInfo(parent, (2, 4, 2), (0, 0, 1)).extend_padding(1)


def test_view_uses_the_parents_offset_and_strides(family):
    view = acl.sub_tensor(G, (0, 1, 2, 0), (1, 2, 3, 1))
    assert view.read()[0, ..., 0].tolist() == [[8, 9, 10], [14, 15, 16]]
    assert acl.roi_pool(view, [[0, 0, 0, 3, 2]], 1, backend=family).item() == 16
    assert view.info == acl.SubTensorInfo(acl.TensorInfo(G.shape, G.dtype), view.shape, view.coords)


def test_write_changes_only_the_view():
    parent = jnp.asarray(G)
    written = acl.sub_tensor(parent, (0, 1, 2, 0), (1, 2, 3, 1)).write(-1)
    assert np.flatnonzero(written != parent).tolist() == [8, 9, 10, 14, 15, 16]
    with pytest.raises(acl.ValidationError, match="do not fit"):
        acl.sub_tensor(parent, (0, 1, 2, 0), (1, 2, 3, 1)).write(np.ones(5))


def test_views_pass_through_jit_and_vmap(family):
    x = random((3, 4, 5))
    view = acl.sub_tensor(x, (0, 1, 1), (3, 2, 3))
    got = jax.jit(jax.vmap(lambda v: acl.pad(v, 1, "edge", backend=family)))(view)
    assert_same(got, np.pad(x[:, 1:3, 1:4], ((0, 0), (1, 1), (1, 1)), "edge"))


@pytest.mark.parametrize("start", [1, 3], ids=["overlapping", "apart"])
def test_padding_from_one_part_of_a_parent_into_another(backend, start):
    def run(x):
        out = acl.sub_tensor(x, (start, 0), (4, 6))
        return acl.pad(acl.sub_tensor(x, (0, 0), (2, 4)), 1, "wrap", out=out, backend=backend)

    x = random((8, 6))
    want = x.copy()
    want[start : start + 4] = np.pad(x[:2, :4], 1, "wrap")
    assert_same(jax.jit(run)(x), want)


def test_concatenation_through_out_copies_nothing():
    def run(parent, a):
        for channel in 0, 4:
            out = acl.sub_tensor(parent, (0, 0, channel), (34, 34, 4))
            parent = acl.pad(acl.sub_tensor(a, (0, 0, channel), (32, 32, 4)), {0: 1, 1: 1}, out=out)
        return parent

    a, parent = random((32, 32, 8)), jnp.ones((34, 34, 8))
    program = compiled(run, parent, a, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 1024
    assert_same(program(parent, a), np.pad(a, ((1, 1), (1, 1), (0, 0))))


def test_fixed_point():
    q8 = acl.QuantizationInfo.fixed_point(4, jnp.int8)
    assert acl.quantize([1.5, -0.0625, 100], q8).values.tolist() == [24, -1, 127]
    assert acl.TensorInfo((2,), "int8", quantization=q8).fixed_point_position == 4
    with pytest.raises(acl.ValidationError, match="position must lie in"):
        acl.QuantizationInfo.fixed_point(8, jnp.int8)


def test_per_channel_quantization_follows_vmap_and_views():
    q = acl.quantize(np.ones((2, 3, 4)), acl.QuantizationInfo([1, 0.5, 0.25], axis=1))
    assert q.quantization.axis == -2
    assert_same(jax.vmap(acl.dequantize)(q), np.ones((2, 3, 4), np.float32))
    assert acl.sub_tensor(q, (0, 1, 0), (2, 2, 4)).read().quantization.scale == (0.5, 0.25)


@vectors.cases("quantization")
def test_acl_quantization(case):
    case.check(acl.quantize(case.tensor("input"), case.quantization("output")))


@vectors.cases("dequantization")
def test_acl_dequantization(case):
    case.check(acl.dequantize(case.tensor("input")))


def test_quantize_saturates_and_maps_nan_to_the_zero_point():
    got = acl.quantize([np.nan, np.inf, -1e30, 0.5, 1.5], acl.QuantizationInfo(1.0, 3, jnp.uint8))
    assert got.values.tolist() == [3, 255, 0, 3, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: acl.QuantizationInfo(0.0), "scale must be positive"),
        (lambda: acl.QuantizationInfo(1e-50), "normal float32"),
        (lambda: acl.QuantizationInfo(1.0, 200), r"zero_point must lie in \[-128, 127\]"),
        (lambda: acl.QuantizationInfo([1.0, 2.0]), "a sequence of scales and an axis"),
        (lambda: acl.QuantizationInfo(1.0, dtype=jnp.float32), "dtype must be one of"),
        (lambda: acl.QTensor(np.zeros(2), acl.QuantizationInfo(1.0)), "acl.quantize converts"),
        (lambda: acl.QTensor([1, 2, 3], acl.QuantizationInfo([1, 2], axis=0)), "has 2 scales"),
        (lambda: acl.TensorInfo((2, -1), "uint8"), "shape must be at least 0"),
        (lambda: acl.sub_tensor(G, (0, 0), (1, 1)), "one entry for each axis"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(acl.ValidationError, match=message):
        make()
