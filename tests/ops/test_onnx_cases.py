"""ONNX's own node cases, for every case of these operators that ours can express."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close

pytestmark = pytest.mark.peers


class Inexpressible(Exception):
    """The case uses something that our operator does not have."""


def require(condition):
    if not condition:
        raise Inexpressible


def padding_of(rank, pads=None, auto_pad=b"NOTSET"):
    require(auto_pad in (b"NOTSET", b"SAME_UPPER"))
    return (
        "SAME" if auto_pad != b"NOTSET" else np.reshape(pads or [0] * 2 * rank, (2, -1)).T.tolist()
    )


def row_norm(operator, x, gamma, beta=None, *, axis=-1, epsilon=1e-5, backend):
    shift = {} if beta is None else {"beta": beta}
    axes = tuple(range(axis % x.ndim, x.ndim))
    return operator(x, gamma=gamma, **shift, axis=axes, epsilon=epsilon, backend=backend)


def group_norm(x, gamma, beta, *, num_groups=None, epsilon=1e-5, backend):
    options = {"gamma": gamma, "beta": beta, "epsilon": epsilon, "layout": "NCHW"}
    if num_groups is None:
        return acl.instance_norm(x, **options, backend=backend)
    return acl.group_norm(x, num_groups, **options, backend=backend)


def pool(kind, x, *, kernel_shape, strides=1, dilations=(1, 1), storage_order=0, **options):
    require(x.ndim == 4 or (x.ndim == 5 and max(dilations) == 1))
    options["exclude_padding"] = not options.pop("count_include_pad", 0)
    padding = padding_of(x.ndim - 2, options.pop("pads", None), options.pop("auto_pad", b"NOTSET"))
    options |= {"stride": strides, "padding": padding}
    if x.ndim == 5:
        return acl.pool3d(x, kind, kernel_shape, layout="NCDHW", **options)
    options |= {"dilation": dilations, "layout": "NCHW"}
    if kind != "max":
        return acl.pool2d(x, kind, kernel_shape, **options)
    values, indices = acl.pool2d(x, kind, kernel_shape, return_indices=True, **options)
    rows, columns = divmod(indices, x.shape[3])  # the cases with indices have one plane
    return values, (columns * x.shape[2] + rows if storage_order else indices)


def unpool(x, indices, shape=None, *, kernel_shape, strides, backend):
    require(x.ndim == 4)
    size = (np.array(x.shape[2:]) - 1) * strides + kernel_shape if shape is None else shape[2:]
    return acl.max_unpool2d(x, np.int32(indices), size.tolist(), layout="NCHW", backend=backend)


def grid_sample(x, grid, *, mode=b"linear", padding_mode=b"zeros", **options):
    require(x.ndim == 4 and mode != b"cubic")
    options |= {"padding": padding_mode.decode(), "layout": "NCHW"}
    return acl.grid_sample(x, grid, mode.decode(), **options)


def conv_transpose(x, w, *, backend, **options):
    require(x.ndim == 5 and not options)
    return acl.conv3d_transpose(x, w.transpose(2, 3, 4, 0, 1), layout="NCDHW", backend=backend)


def attention(q, k, v, mask=None, *past, q_num_heads=0, kv_num_heads=0, backend, **options):
    require(not past and options.keys() <= {"scale", "is_causal"})
    counts = q_num_heads, kv_num_heads, kv_num_heads
    operands = [
        x.reshape(*x.shape[:2], count, -1) if x.ndim == 3 else x.swapaxes(1, 2)
        for x, count in zip((q, k, v), counts, strict=True)
    ]
    if mask is not None:
        # ONNX pads a short mask, and gives a query without keys zeros.
        is_kept = mask if mask.dtype == bool else mask > -np.inf
        is_kept = np.tril(is_kept) if options.get("is_causal") else is_kept
        require(mask.shape[-1] == operands[1].shape[1] and is_kept.any(-1).all())
        options["mask" if mask.dtype == bool else "bias"] = mask
    result = acl.attention(*operands, **options, backend=backend)
    return result.reshape(*q.shape[:2], -1) if q.ndim == 3 else jnp.swapaxes(result, 1, 2)


OPERATORS = {
    "MatMul": acl.matmul,
    "Softmax": acl.softmax,
    "LogSoftmax": functools.partial(acl.softmax, log=True),
    "LayerNormalization": functools.partial(row_norm, acl.layer_norm),
    "RMSNormalization": functools.partial(row_norm, acl.rms_norm),
    "GroupNormalization": group_norm,
    "InstanceNormalization": group_norm,
    "MaxPool": functools.partial(pool, "max"),
    "AveragePool": functools.partial(pool, "avg"),
    "MaxUnpool": unpool,
    "GridSample": grid_sample,
    "ConvTranspose": conv_transpose,
    "Attention": attention,
}


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


@pytest.mark.parametrize("name", OPERATORS)
def test_node_cases(name, family):
    from onnx.helper import get_attribute_value

    ran = 0
    for case in node_cases():
        (node,) = case.model.graph.node
        if node.op_type != name or "expanded" in case.name:
            continue
        inputs, wanted = case.data_sets[0]
        given = iter(inputs)
        operands = [next(given) if each else None for each in node.input]
        options = {each.name: get_attribute_value(each) for each in node.attribute}
        try:
            got = OPERATORS[name](*operands, **options, backend=family)
        except Inexpressible:
            continue
        for each, want in zip(jax.tree.leaves(got), wanted, strict=False):
            step = 4 * float(jnp.finfo(each.dtype).eps) if each.dtype.kind in "fV" else 0
            # One case of AveragePool is written out with four decimals.
            assert_close(each, want, max(2e-4 if name == "AveragePool" else 1e-4, step))
        ran += 1
    assert ran
