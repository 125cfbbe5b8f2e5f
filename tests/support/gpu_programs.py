"""Programs that the planners produce for a GPU, which between them hold every kernel.

They are planned without a device, so that compilers can be tried on them.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.glue import interpreter
from acl_jax.backends.gpu.program import plan_structs
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.opencl import OPENCL
from acl_jax.ops.movement.relayout import relayout
from acl_jax.ops.norm.normalize import normalize
from tests.support.processes import ROOT

GPU = Target(
    units=8,
    largest_group=256,
    local_bytes=48 << 10,
    has_fast_local=True,
    is_cpu=False,
    has_many_registers=False,
)
NVIDIA = GPU.replace(has_many_registers=True)
IMAGES, RING = np.ones((2, 16, 16, 8), "f4"), ((0, 0), (1, 1), (1, 1), (0, 0))
ROIS, STEPS = np.ones((3, 5), "f4"), acl.QuantizationInfo(0.1)


def _gradient(function):
    return jax.grad(lambda x: jnp.square(function(x)).sum())


def _max_pool(x):
    return acl.pool2d(x, "max", 3, stride=2)


def _written_max_pool(x):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def _int8(x):
    return acl.quantize(x, STEPS)


def _indexing(x):
    y = _max_pool(x).reshape(-1, 2)
    order = jnp.argsort(y[:, 0])
    return _max_pool(x + y.at[order // 2].add(y[order]).cumsum(0).max())


def _statistics(x):
    y = _max_pool(x.repeat(99, 0))
    return y.sum((0, 1, 2)), (y * y).sum((0, 1, 2)), y + 1, y * 2


# Each is a function of IMAGES, with the settings that the tuner is taken to have chosen.
CASES = [
    (lambda x: acl.conv2d(x, np.ones((3, 3, 8, 64), "f4"), activation="gelu"), {}),
    (lambda x: acl.conv2d(x, np.ones((3, 3, 8, 8), "f4")), {"cut": "4x8 split 2"}),
    (lambda x: acl.conv2d_transpose(x, x[:, :2, :8], stride=2), {"cut": "4x8"}),
    (
        lambda x: _gradient(lambda w: acl.conv2d(x, w))(x[:, :2, :8]),
        {"cut": "4x8", "product": "4x8"},
    ),
    (lambda x: acl.depthwise_conv2d(x.astype("f2"), np.ones((3, 3, 8), "f2")), {}),
    (lambda x: acl.depthwise_conv2d(x.repeat(99, 0), np.ones((5, 5, 8), "f4")), {}),
    (lambda x: acl.depthwise_conv2d(x.repeat(199, 0), np.ones((7, 7, 8), "f4")), {}),
    (lambda x: _gradient(lambda w: acl.depthwise_conv2d(x, w))(x[0, :3, :3]), {}),
    (lambda x: _gradient(lambda w: acl.conv2d(x, w))(x[:, :2, :8].repeat(8, 3)), {}),
    (lambda x: acl.conv2d(x.repeat(99, 0), np.ones((3, 3, 8, 256), "f4")), {}),
    (lambda x: acl.conv2d(_int8(x), _int8(np.ones((1, 1, 8, 8), "f4"))), {"cut": "4x8"}),
    (lambda x: acl.activation(_int8(x), "logistic", out_quantization=STEPS), {}),
    (_gradient(lambda x: acl.roi_align(x, ROIS, 2, layout="NCHW")), {}),
    (_gradient(lambda x: acl.roi_pool(x, ROIS, 2)), {}),
    (lambda x: acl.roi_align(_int8(x), ROIS, 2), {}),
    (lambda x: acl.nms(x[0, 0, :, :4], x[0, 0, :, 0], 0.5), {}),
    (_gradient(lambda x: acl.pad(x, RING, "reflect")), {}),
    (lambda x: acl.batch_to_space(acl.space_to_batch(x, 2), 2), {}),
    (lambda x: relayout(x.reshape(2, 8, 16, 16), "NCHW", None), {}),
    (lambda x: _gradient(lambda s: normalize(x, s, s, s, backend=None))(x[0, 0, 0]), {}),
    (lambda x: acl.matmul(x.repeat(99, 0).repeat(8, 2), x[0, 0].T.repeat(16, 1)), {}),
    (lambda x: acl.matmul(x.reshape(8, -1), x.reshape(-1, 8)), {"product": "4x8 split 2"}),
    (_gradient(lambda x: acl.attention(x, x, x, is_causal=True)), {}),
    (lambda x: _gradient(lambda w: acl.conv3d(x, w))(x[:, :2, :2, None].repeat(8, 3)), {}),
    (lambda x: _gradient(lambda g: acl.layer_norm(x.repeat(8, 3), gamma=g))(x.ravel()[:64]), {}),
    (_gradient(lambda x: acl.group_norm(x, 2, activation="relu")), {}),
    (_gradient(acl.softmax), {}),
    (acl.local_response_norm, {}),
    (_gradient(lambda x: acl.grid_sample(x, x[..., :2])), {}),
    (_gradient(lambda x: acl.max_unpool2d(*acl.pool2d(x, "max", 2, return_indices=True), 16)), {}),
    (lambda x: acl.resize(x, 20, "nearest"), {}),
    (lambda x: acl.resize(x.astype(jnp.bfloat16), 7), {"method": "bands"}),
    (lambda x: acl.pool2d(x, "avg"), {"method": "windows"}),
    (_gradient(_max_pool), {"gradient": "rolling"}),
    (_gradient(_max_pool), {"gradient": "bands"}),
    (_gradient(acl.accelerate(_written_max_pool)), {}),
    (lambda x: jax.jvp(_max_pool, [x], [x]), {}),
    (acl.accelerate(lambda x: _max_pool(jnp.tanh(_max_pool(x)) * 2).sum(-1)), {}),
    (acl.accelerate(_indexing), {}),
    (acl.accelerate(_statistics), {}),
]


@functools.cache
def planned_kernels(target=GPU):
    """For each program, the kernels of it that were launched."""
    found = {interpreter.program(): {"interpret"}}

    def emit(device, job, arrays, results, keep):
        for launch in job.launches:
            launch.encode_plan()
            found.setdefault(launch.program, set()).add(launch.kernel)
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    without_a_device = {
        "resolve": lambda request: "0",
        "identity": lambda device: "no device",
        "target": lambda device: target,
        "largest_group": lambda device, launch: target.largest_group,
        "emit": emit,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(jax.clear_caches)
        for name, method in without_a_device.items():
            stack.enter_context(mock.patch.object(OPENCL, name, method))
        stack.enter_context(acl.use_backend("opencl"))
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        stored = stack.enter_context(mock.patch.object(tuning_cache, "stored"))
        for function, stored.return_value in CASES:
            jax.clear_caches()
            jax.jit(function).lower(IMAGES)
    return found


def declared_kernels():
    """The name of every kernel in `kernels/opencl`."""
    files = list((ROOT / "kernels/opencl").glob("*/*.cl"))
    names = {kernel for file in files for kernel in plan_structs(file.stem)}
    assert len(names) == sum(file.read_text().count("\n__kernel ") for file in files)
    return names
