"""`accelerate` on 3-D models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from tests.support import random
from tests.support.graphs import check, conv, with_gradient

VOLUMES = random((2, 4, 4, 6, 8))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3, 3, 3))(x)))
        deep = nn.Conv(8, (3, 1, 1), feature_group_count=8)(nn.max_pool(skip, (2, 2, 2), (2, 2, 2)))
        both = [nn.ConvTranspose(8, (2, 2, 2), (2, 2, 2))(deep), skip]
        return nn.avg_pool(nn.Conv(2, (1, 1, 1))(jnp.concatenate(both, -1)), (2, 3, 2))


VARIABLES = UNet().init(jax.random.key(0), VOLUMES)


def test_a_u_net(gpu):
    for name in "cpu", gpu:
        with acl.use_backend(name):
            layers, _ = check(lambda x: UNet().apply(VARIABLES, x), VOLUMES)
        wanted = "conv 3x3x3 + bias", "max pool 2x2x2 stride 2x2x2", "sum pool 2x3x2"
        assert gpu == "cuda" or {*wanted, "conv 2x2x2 transposed by 2x2x2 + bias"} <= set(layers)


def test_a_written_gradient():
    layers, left = check(with_gradient(UNet().apply), VARIABLES, VOLUMES, gradient=False)
    assert {"weight gradient of conv 3x3x3", "gradient of max pool 2x2x2 stride 2x2x2"} <= set(
        layers
    )
    assert not left & {"conv_general_dilated", "select_and_scatter_add"}


def test_channels_first_with_padding_in_front():
    first, second = (eqx.nn.Conv3d(4, 4, 3, key=jax.random.key(n)) for n in (0, 1))

    def model(x):
        hidden = jax.nn.relu(first(jnp.pad(x, ((0, 0), (1, 1), (2, 0), (1, 1)))))
        return second(eqx.nn.MaxPool3d(2, 1)(hidden))

    layers, _ = check(jax.vmap(model), VOLUMES)
    assert layers == ["conv 3x3x3 + padding + bias + relu", "max pool 2x2x2", "conv 3x3x3 + bias"]


def test_2d_layers_keep_the_names_that_calibrations_give_them():
    def model(x):
        planes = nn.Conv(4, (3, 3, 3)).apply({"params": {"kernel": w, "bias": np.ones(4, "f4")}}, x)
        return conv(planes[:, 0])

    w = random((3, 3, 3, 8, 4))
    assert [row.name for row in acl.explain(model, VOLUMES).layers] == ["volume1", "conv1"]
    calibration = acl.calibrate(model, [VOLUMES], progress=False)
    in_int8 = acl.accelerate(model, calibration=calibration)
    assert "conv1" in [row.name for row in acl.explain(in_int8, VOLUMES).layers]
