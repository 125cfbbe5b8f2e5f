"""What a plain sum of products gets exactly, Winograd's algorithm must get too."""

import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, random

W = random((3, 3, 20, 24), seed=1)
# Tiles of four outputs, with ragged edges, and tiles of two.
SHAPES = {"F4": ((2, 21, 19, 20), W), "F2": ((1, 8, 9, 72), random((3, 3, 72, 72), seed=1))}


def windows(x):
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))


def plain_sums(x, w):
    with np.errstate(invalid="ignore"):
        return np.einsum("nyxcij,ijcf->nyxf", windows(x), w)


def layer(x, w, *args, **options):
    """With the weights closed over, as an eager call would not have them."""
    return jax.jit(lambda x: acl.conv2d(x, w, *args, padding="SAME", **options))(x)


def assert_uses_winograd(x, w, isa):
    tiled, direct = (layer(x, w, winograd=on, backend=isa) for on in (True, False))
    assert not np.array_equal(tiled, direct)


@pytest.mark.parametrize(("shape", "w"), SHAPES.values(), ids=SHAPES)
def test_a_window_of_zeros_gives_exactly_the_bias(isa, shape, w):
    rng = np.random.default_rng(0)
    assert_uses_winograd(random(shape), w, isa)
    bias, residual = random(w.shape[3:]), random((*shape[:3], w.shape[3]))
    for density in 0.03, 0.2:
        x = random(shape) * (rng.random((*shape[:3], 1)) < density)
        x[0, 5, 5, :-1], x[0, 5, 5, -1] = 0, 3  # only its last channel tells it from a zero
        options = {"residual": residual, "activation": "relu", "backend": isa}
        got, blank = layer(x, w, bias, **options), ~windows(x).any(axis=(3, 4, 5))
        assert blank.any()
        np.testing.assert_array_equal(got[blank], np.maximum(bias + residual, 0)[blank])
        assert_close(got, np.maximum(plain_sums(x, w) + bias + residual, 0))


@pytest.mark.parametrize(("shape", "w"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_reaches_only_its_own_windows(isa, shape, w, bad):
    assert_uses_winograd(random(shape), w, isa)
    convolve = jax.jit(lambda x: layer(x, w, backend=isa))
    for y, x_at in np.ndindex(4, 4):  # every place in a tile
        x = random(shape)
        x[0, 2 + y, 3 + x_at, y * x_at] = bad
        x[0, :2, -3:] = 0
        x[0, 0, -1, 0] = -bad  # among zeros
        np.testing.assert_allclose(convolve(x), plain_sums(x, w), atol=1e-3)


def with_filter(values):
    w = W.copy()
    w[..., 7] = values
    return w


DESIGNED = {
    "positive": np.abs(W),
    "one negative filter": with_filter(-np.abs(W[..., 7])),
    "whole": np.round(3 * W),
    "one filter of sixteenths": with_filter(np.round(16 * W[..., 7]) / 16),
    "an empty tap": W * np.float32([[1, 1, 1], [1, 1, 1], [1, 0, 1]])[..., None, None],
    "an infinity": np.where(W.max() == W, np.float32(np.inf), W),
}


@pytest.mark.parametrize("w", DESIGNED.values(), ids=DESIGNED)
def test_designed_weights_are_summed_directly(w):
    x = random((1, 24, 24, 20))

    def convolve(x, w=w):
        return acl.conv2d(x, w, padding="SAME", backend="cpu")

    want = layer(x, w, winograd=False, backend="cpu")
    np.testing.assert_array_equal(jax.jit(convolve)(x), want)
    np.testing.assert_array_equal(jax.jit(convolve)(x, acl.prepare(w, backend="cpu")), want)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.vjp(convolve, x)[0])(x), want)
    np.testing.assert_array_equal(convolve(x), want)


@pytest.mark.parametrize("dead", [0, 1e-20], ids=["zero", "tiny"])
def test_a_dead_filter_does_not_rule_winograd_out(dead):
    assert_uses_winograd(random((1, 24, 24, 20)), with_filter(dead), "cpu")


def test_the_environment_turns_winograd_off(monkeypatch):
    x = random((1, 24, 24, 20))
    monkeypatch.setenv("ACL_JAX_WINOGRAD", "0")
    want = acl.conv2d(x, W, winograd=False, backend="cpu")
    np.testing.assert_array_equal(acl.conv2d(x, W, backend="cpu"), want)
