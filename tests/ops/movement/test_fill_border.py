import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from tests.conftest import BACKENDS, FAMILIES, require, with_gles
from tests.support import (
    assert_same,
    compiled,
    custom_calls,
    layouts,
    random,
    seeds,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example

backend, family = with_gles(BACKENDS), with_gles(FAMILIES)


@vectors.cases("fill_border")
def test_acl_vectors(case, backend):
    """ACL draws in the padding of a buffer; here that buffer is the parent of a view."""
    params, shape = case.params, case.array("input").shape
    region = params.get("valid_region", {"anchor": [0] * len(shape), "shape": shape})
    coords = np.array(region["anchor"])
    coords[-2:] += np.array(params["padding"])[:, 0]
    view = acl.sub_tensor(case.tensor("allocation_before"), coords, region["shape"])
    got = acl.fill_border(
        view,
        np.minimum(params["border"], params["padding"]),  # ACL cuts it down silently
        params["border_mode"],
        constant_values=case.real(params["constant_value"] or 0),
        layout="NCHW",
        backend=backend,
    )
    case.check(got, "allocation")


@pytest.mark.parametrize("mode", ["constant", "replicate"])
@given(
    inside=st.tuples(
        st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.sampled_from([1, 3, 16])
    ),
    border=st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2),
    dtype=st.sampled_from([np.uint8, np.float16, np.float32]),
    layout=layouts,
    seed=seeds,
)
def test_equals_padding_the_inside(everywhere_with_gles, mode, inside, border, dtype, layout, seed):
    image, widths = random(inside, dtype, seed), ((0, 0), *border, (0, 0))
    x = to_layout(np.pad(image, widths, constant_values=99), layout)
    want = (
        np.pad(image, widths, "edge")
        if mode == "replicate"
        else np.pad(image, widths, constant_values=5)
    )
    options = {"border": border, "mode": mode, "constant_values": 5, "layout": layout}
    for got in everywhere_with_gles(functools.partial(acl.fill_border, **options), x):
        assert_same(got, to_layout(want, layout))


def test_replicate_around_a_view(backend):
    parent = jnp.zeros((4, 5, 1), int).at[1:3, :2, 0].set(jnp.array([[1, 2], [3, 4]]))
    view = acl.sub_tensor(parent, (1, 0, 0), (2, 2, 1))
    got = acl.fill_border(view, ((1, 0), (0, 2)), "replicate", backend=backend)
    assert got[..., 0].tolist() == [[1, 2, 2, 2, 0], [1, 2, 2, 2, 0], [3, 4, 4, 4, 0], [0] * 5]
    assert parent.sum() == 10


def test_constant_may_cover_the_image(backend):
    got = acl.fill_border(np.ones((2, 5, 3)), 1, constant_values=4, backend=backend)
    assert_same(got, np.full((2, 5, 3), 4, np.float32))


def test_traced_constant(family):
    got = jax.jit(lambda c: acl.fill_border(np.ones((3, 3)), 1, constant_values=c, backend=family))(
        2
    )
    assert got.tolist() == [[2, 2, 2], [2, 1, 2], [2, 2, 2]]


def test_undefined_runs_no_kernel(family):
    assert not custom_calls(
        lambda x: acl.fill_border(x, 1, "UNDEFINED", backend=family), random((4, 4, 1))
    )


@pytest.mark.parametrize("name", ["cpu", "opencl", "gles"])
def test_in_place_when_donated(name):
    require(name)

    def twice(x):
        x = acl.fill_border(x, 2, "replicate", backend=name)
        return acl.fill_border(acl.sub_tensor(x, (0, 4, 4, 0), (2, 8, 8, 3)), 1, backend=name)

    x = jnp.ones((2, 64, 64, 8)) * 2
    address = x.unsafe_buffer_pointer()
    program = compiled(twice, x, donate_argnums=0)
    assert " copy(" not in program.as_text()
    assert program(x).unsafe_buffer_pointer() == address


def test_the_callers_array_never_changes(family):
    x = jnp.ones((5, 5, 2))
    assert jax.jit(lambda x: acl.fill_border(x, 1, backend=family))(x).sum() == 18
    assert x.sum() == 50


@pytest.mark.parametrize(
    ("x", "args", "message"),
    [
        (
            np.ones((4, 5, 1)),
            (3,),
            r"fill_border: border \(3, 3\) is more than the image's height, 4",
        ),
        (np.ones((4, 5, 1)), (2, "replicate"), "leaves nothing to replicate"),
        (np.ones(4), (1,), "rank 3 or more"),
        (np.ones((4, 5, 1)), ((1, 2, 3),), "border must be an integer"),
        (
            acl.sub_tensor(np.ones((4, 5, 1)), (1, 0, 0), (2, 2, 1)),
            (1,),
            "does not fit in its parent",
        ),
    ],
)
def test_refusals(x, args, message):
    with pytest.raises(acl.ValidationError, match=message):
        acl.fill_border(x, *args)


RING = ((0, 0), (1, 2), (2, 1), (0, 0))


class TestContract(Contract):
    examples = (
        Example(
            "replicate",
            lambda x, backend: acl.fill_border(x, RING[1:3], "replicate", backend=backend),
            (random((8, 8, 6, 3)),),
            lambda x: jnp.pad(x[:, 1:-2, 2:-1], RING, "edge"),
        ),
        Example(
            "around a view",
            lambda x, backend: acl.fill_border(
                acl.sub_tensor(x, (0, 2, 2, 0), (len(x), 3, 3, 2)),
                RING[1:3],
                constant_values=3,
                backend=backend,
            ),
            (random((8, 8, 6, 3)),),
            lambda x: (
                jnp.asarray(x)
                .at[:, 1:7, :, :2]
                .set(jnp.pad(x[:, 2:5, 2:5, :2], RING, constant_values=3))
            ),
        ),
    )
