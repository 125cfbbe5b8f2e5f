"""The OpenGL ES runtime. Values are tested with the other back ends', in test_pad.py and
test_fill_border.py."""

import concurrent.futures
import mmap
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.gles import driver, pad
from acl_jax.backends.shapes.padding import PadAxis
from tests.conftest import require
from tests.support import (
    assert_same,
    check_forking,
    compiled,
    custom_calls,
    random,
    run_python,
    run_with_cache,
    seeds,
)

MODES = ("constant", "reflect", "symmetric", "edge", "wrap")

WIDTHS = ((0, 0), (2, 1), (1, 3))


@pytest.fixture(autouse=True)
def gles():
    return require("gles")


def _reflect(x, backend="gles"):
    return acl.pad(x, WIDTHS, "reflect", backend=backend)


def test_every_device_by_index_and_by_name():
    devices = [device for device in acl.devices() if device.backend.startswith("gles")]
    assert [d.kind for d in devices] == sorted((d.kind for d in devices), reverse=True)
    x = random((2, 3, 5))
    for device in devices * 2:
        assert "OpenGL ES 3." in device.name
        for name in device.backend, f"gles:{device.name[:8].upper()}":
            assert_same(_reflect(x, name), np.pad(x, WIDTHS, "reflect"))
    with pytest.raises(acl.BackendError, match=r"no OpenGL ES device matches '99' \(gles:0 is"):
        _reflect(x, "gles:99")


def test_other_operators_are_refused_by_keyword_and_otherwise_left_to_auto():
    x = random((1, 4, 4, 2))
    with pytest.raises(acl.BackendError, match=r"gles back end cannot run .* it has no kernel"):
        acl.pool2d(x, "max", 2, backend="gles")
    with acl.use_backend("gles"):
        targets = custom_calls(lambda x: acl.pool2d(acl.fill_border(x, 1), "max", 2), x)
    assert [target.split("_")[1] for target in targets] == ["gles", "cpu"]


def test_vmap_and_sharding():
    x = random((2, 4, 3, 5), np.float16)
    mesh = jax.make_mesh((4,), ("n",), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "n")))
    program = compiled(jax.vmap(_reflect), sharded)
    assert "all-gather" not in program.as_text()
    assert_same(program(sharded), np.pad(x, ((0, 0), *WIDTHS), "reflect"))


@settings(max_examples=4 * settings().max_examples)
@given(
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from([np.uint8, np.float16, np.float32, np.complex64]),
    limit=st.sampled_from([16, 60, 400, 2**20]),
    seed=seeds,
)
def test_views_in_pieces_of_any_size(mode, dtype, limit, seed):
    """Narrow elements share words with their neighbours outside the view and in other pieces."""
    rng = np.random.default_rng(seed)
    shape, widths = rng.integers(1, 7, 3), rng.choice([0, 0, 1, 2, 8], (3, 2))
    options = {"constant_values": 7} if mode == "constant" else {}

    def inside_a_parent(shape):
        before, after = rng.choice([0, 0, 1, 3], (2, 3))
        window = tuple(map(slice, before, before + shape))
        parent = random(before + shape + after, dtype, rng.integers(99))
        return acl.sub_tensor(parent, before, shape), parent.copy(), window

    (x, source, read), (out, want, written) = map(inside_a_parent, (shape, shape + widths.sum(1)))
    want[written] = np.pad(source[read], widths, mode, **options)
    with mock.patch.object(pad, "largest_piece", return_value=limit):
        run = jax.jit(lambda x, out: acl.pad(x, widths, mode, out=out, backend="gles", **options))
        assert_same(run(x, out), want)


@pytest.mark.parametrize("mode", MODES)
def test_a_piece_uploads_exactly_the_indices_that_it_copies(mode):
    options = {"constant_values": -1} if mode == "constant" else {}
    for length in 1, 2, 3, 5:
        axis = PadAxis(length, 11, 11, 1, 1)
        indices = np.pad(np.arange(length), 11, mode, **options).tolist()
        for first, last in zip(*np.triu_indices(len(indices)), strict=True):
            copied = [index for index in indices[first : last + 1] if index >= 0]
            want = range(min(copied, default=0), max(copied, default=-1) + 1)
            assert pad._Stretch(axis, first, last + 1 - first).sources(mode) == want


def test_more_than_one_dispatch_can_cover():
    x = np.arange(2**23 + 5, dtype=np.int32)
    assert np.array_equal(acl.pad(x, 3, "wrap", backend="gles"), np.pad(x, 3, "wrap"))


def test_a_view_with_strides_beyond_32_bits():
    # JAX uses aligned memory in place, so the pages that nothing touches cost nothing.
    parent = np.frombuffer(mmap.mmap(-1, 2**33 + 16), np.uint8).reshape(2, -1)
    parent[:, -2:] = (1, 2), (3, 4)
    view = acl.sub_tensor(jax.device_put(parent), (0, 2**32 + 6), (2, 2))
    assert_same(acl.pad(view, 1, "wrap", backend="gles"), np.pad(parent[:, -2:], 1, "wrap"))


def test_a_padded_axis_beyond_the_shaders_integers_is_refused():
    with pytest.raises(acl.BackendError, match="1073741823 elements at most, not 1073741825"):
        acl.pad(np.ones(1, "uint8"), (0, 2**30), backend="gles")


def test_a_failed_build_carries_the_compilers_log():
    with pytest.raises(acl.BackendError, match=r"(?s)could not build a shader.*undeclared_name"):
        driver.build(0, "#version 310 es\nvoid main() { undeclared_name = 1; }")
    assert acl.pad([1], 1, backend="gles").tolist() == [0, 1, 0]


def test_calls_from_many_threads():
    inputs = [random((4, 50, 50), seed=seed) for seed in range(8)]

    def agrees(x):
        return all(np.array_equal(_reflect(x), np.pad(x, WIDTHS, "reflect")) for _ in range(10))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, inputs))


def test_no_driver_is_an_error_with_a_remedy(tmp_path):
    script = """
        import runpy, acl_jax as acl
        assert not any("gles" in device.backend for device in acl.devices())
        runpy.run_module("acl_jax", run_name="__main__")
    """
    printed = run_python(script, __EGL_VENDOR_LIBRARY_FILENAMES=str(tmp_path / "none.json"))
    (line,) = (line for line in printed.splitlines() if "gles" in line)
    assert "not available" in line
    assert "libegl1" in line


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_listing_devices_leaves_the_driver_out_of_this_process():
    script = """
        import pathlib, acl_jax as acl
        print(any(device.backend == "gles:0" for device in acl.devices()))
        print("libEGL" in pathlib.Path("/proc/self/maps").read_text())
    """
    assert run_python(script).split() == ["True", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_import_opens_nothing_and_fork_after_opening_is_a_clear_error():
    check_forking("gles", unopened='"libEGL" not in Path("/proc/self/maps").read_text()')


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_is_a_clear_error_and_the_device_recovers():
    software = [d.backend for d in acl.devices() if d.backend[:4] == "gles" and d.kind == "cpu"]
    if not software:
        pytest.skip("only a software device's memory can be capped")
    script = """
        import pathlib, resource, sys, jax, acl_jax as acl
        fill = jax.jit(lambda x: acl.fill_border(x, 1, backend=sys.argv[1]), donate_argnums=0)
        x, y = (jax.numpy.ones((2000, 2000)) for _ in range(2))
        x = fill(x).block_until_ready()
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**22, limits[1]))
        try:
            fill(x).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(int(fill(y).sum()))
    """
    # Otherwise malloc would find room in address space that it already holds.
    lean = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    error, total = run_python(script, software[0], JAX_PLATFORMS="cpu", **lean).splitlines()
    assert "RESOURCE_EXHAUSTED: acl_jax: the OpenGL ES device is out of memory" in error
    assert int(total) == 1998**2


def test_a_second_process_hits_the_persistent_cache_and_both_exit_with_work_in_flight(tmp_path):
    script = """
        x = np.ones((500, 500), "float32")
        run = jax.jit(lambda x: acl.pad(x, 1, "edge", backend="gles"))
        print(np.asarray(run(x)).sum(), count("misses"))
        unfinished = [run(x) for _ in range(10)]
    """
    runs = [run_with_cache(script, tmp_path) for _ in range(2)]
    assert runs == [["252004.0", "1"], ["252004.0", "0"]]
