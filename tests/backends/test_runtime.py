"""Choosing a back end, validating, and what happens across threads and processes."""

import concurrent.futures
import os

import jax
import numpy as np
import pytest
from jax._src import dispatch

import acl_jax as acl
from acl_jax import compat
from acl_jax.ops.movement.pad import _pad
from tests.support import (
    ROOT,
    assert_close,
    assert_same,
    compiled,
    custom_calls,
    random,
    run_python,
    run_with_cache,
)

X = random((3, 4))


def _reflect(x, **options):
    return acl.pad(x, 1, "reflect", **options)


def test_keyword_beats_context_beats_environment(monkeypatch, opencl):
    monkeypatch.setenv("ACL_JAX_BACKEND", "OpenCL")
    assert custom_calls(lambda x: _reflect(x), X) == ["acl_opencl"]
    with acl.use_backend("xla"):
        assert custom_calls(lambda x: _reflect(x), X) == []
        assert custom_calls(lambda x: _reflect(x, backend="cpu"), X) == ["acl_cpu_gather"]


def test_a_jitted_function_follows_the_context():
    function = jax.jit(_reflect)
    assert "acl_cpu" in function.lower(X).as_text()
    with acl.use_backend("xla"):
        assert "acl_cpu" not in function.lower(X).as_text()


def test_missing_devices_are_errors_with_a_remedy(opencl):
    with pytest.raises(acl.BackendError, match=r"no OpenCL device matches 'abacus' \(opencl:0 is"):
        _reflect(X, backend="opencl:abacus")
    with pytest.raises(acl.BackendError, match="it has portable"):
        _reflect(X, backend="cpu:mmx")


def test_opencl_device_by_name_or_index(opencl):
    device = next(device for device in acl.devices() if device.backend == "opencl:0")
    for name in device.backend, f"opencl:{device.name[:8].upper()}":
        assert_same(_reflect(X, backend=name), np.pad(X, 1, "reflect"))


def test_isa_cap(monkeypatch):
    monkeypatch.setenv("ACL_JAX_ISA", "portable")
    assert [d.backend for d in acl.devices() if d.backend.startswith("cpu")] == ["cpu:portable"]
    monkeypatch.setenv("ACL_JAX_ISA", "sse9")
    with pytest.raises(acl.ValidationError, match="ACL_JAX_ISA must be one of"):
        _reflect(X, backend="cpu")


def test_an_instruction_set_of_another_architecture_is_refused(monkeypatch):
    foreign = "avx2" if "cpu:neon" in [device.backend for device in acl.devices()] else "neon"
    with pytest.raises(acl.BackendError, match=f"no instruction set '{foreign}' here"):
        _reflect(X, backend=f"cpu:{foreign}")
    monkeypatch.setenv("ACL_JAX_ISA", foreign)
    with pytest.raises(acl.ValidationError, match=f"one of portable, .* on .*; got '{foreign}'"):
        _reflect(X, backend="cpu")


def test_validate_gives_the_message_that_a_call_raises():
    info = acl.TensorInfo(
        (1, 3, 5, 4), "int8", layout="NCHW", quantization=acl.QuantizationInfo(0.5)
    )
    status = acl.validate(acl.space_to_batch, info, 2)
    with pytest.raises(acl.ValidationError) as error:
        acl.space_to_batch(np.zeros(info.shape), 2, layout="NCHW")
    assert (bool(status), status.message, status.output) == (False, str(error.value), None)
    status = acl.validate(acl.space_to_batch, info, 2, ((0, 1), (0, 0)))
    assert status.output == acl.TensorInfo(
        (4, 3, 3, 2), "int8", layout="NCHW", quantization=info.quantization
    )


def test_validate_takes_any_description_and_computes_nothing():
    huge = jax.ShapeDtypeStruct((2**20, 2**20), np.float32)
    assert acl.validate(acl.pad, huge, np.array([1, 1])).output.shape == (2**20 + 2,) * 2
    view = acl.SubTensorInfo(acl.TensorInfo((9, 9), "uint8"), (3, 3), (1, 1))
    assert acl.validate(acl.pad, view, 1).output.shape == (5, 5)
    assert acl.validate(acl.pad, X, 1).output.dtype == np.float32


def test_the_private_jax_name_is_still_there():
    assert _pad.primitive in dispatch.prim_requires_devices_during_lowering


def test_a_plain_jit_is_told_from_one_that_places_its_result():
    def params(**options):
        return jax.make_jaxpr(jax.jit(lambda x: -x, **options))(X).eqns[0].params

    sharding = jax.device_put(X).sharding
    assert compat.is_plain_jit(params())
    assert not compat.is_plain_jit(params(out_shardings=sharding))


def test_an_old_jaxlib_gets_a_clear_message():
    with pytest.raises(acl.BackendError, match=r"needs jaxlib 99\.0\.0 or newer"):
        compat.require_jaxlib("99.0.0")


def test_an_old_jaxlib_is_refused_before_jax_is_imported():
    script = """
        import sys, jaxlib
        jaxlib.__version__ = "0.9.12"
        try:
            import acl_jax
        except RuntimeError as error:
            print("jax" in sys.modules, error)
    """
    assert run_python(script).startswith("False this build of acl_jax needs jaxlib 0.10.2 or newer")
    assert f'"jaxlib>={compat.OLDEST_JAXLIB}"' in (ROOT / "pyproject.toml").read_text()


def test_calls_from_many_threads(family):
    inputs = [random((4, 150, 150, 3), seed=seed) for seed in range(8)]
    program = compiled(lambda x: _reflect(x, backend=family), inputs[0])

    def agrees(x):
        want = np.pad(x, 1, "reflect")
        return all(np.array_equal(program(x), want) for _ in range(5))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, inputs))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize("cores", [1, 2])
def test_independent_kernels_do_not_starve_the_pool(cores):
    script = """
        import os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import jax, numpy as np, acl_jax as acl
        run = jax.jit(lambda xs: [acl.pad(x, 1, "edge") for x in xs])
        xs = [jax.numpy.full((300, 300), i, float) for i in range(16)]
        for _ in range(200):
            results = jax.block_until_ready(run(xs))
        print(sum(int(r[0, 0]) for r in results))
    """
    assert run_python(script, cores).strip() == "120"


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    script = """
        import jax, jax.numpy as jnp, acl_jax as acl
        @jax.jit
        def corner():
            x = acl.pad(jnp.full((1, 1, 1, 1), 9, "int8"), {1: (46340, 0), 2: (46340, 0)})
            return acl.roi_pool(x, [[0, 46338, 46338, 46341, 46341]], 1)
        print(corner().item())
    """
    assert run_python(script, JAX_PLATFORMS="cpu").strip() == "9"


@pytest.mark.slow
def test_sharded_program_hits_the_persistent_cache(tmp_path, opencl):
    script = """
        jax.config.update("jax_num_cpu_devices", 4)
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("n",)), jax.P("n"))
        x = jax.device_put(np.ones((8, 4, 4), "float32"), sharding)
        y = jax.jit(lambda x: acl.pad(acl.pad(x, {1: 1}, "edge"), {2: 1}, backend="opencl"))(x)
        print(np.asarray(y).sum(), count("misses"))
    """
    runs = [run_with_cache(script, tmp_path) for _ in range(2)]
    assert runs == [["192.0", "1"], ["192.0", "0"]]


def test_command_line_lists_devices():
    assert "cpu:portable" in run_python(
        "import runpy; runpy.run_module('acl_jax', run_name='__main__')"
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: acl.conv2d(x, np.ones((1, 1, 4, 1), "f4"), winograd="no"),
        lambda x: acl.softmax(x, log="no"),
        lambda x: acl.box_transform(x, x, 8, apply_scale="no"),
        lambda x: acl.box_transform(x, x, 8, correct_coords="no"),
        lambda x: acl.tune(_reflect, x, progress="no"),
    ],
)
def test_a_word_is_not_a_boolean(call):
    with pytest.raises(acl.ValidationError, match="must be True or False, got 'no'"):
        call(X[None])


def test_numpy_is_told_how_to_get_the_values():
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(acl.quantize(X, acl.QuantizationInfo(1.0)))
    with pytest.raises(TypeError, match="read"):
        np.asarray(acl.sub_tensor(X, (0, 0), (1, 1)))


def test_export_with_a_symbolic_height():
    w, (height,) = random((3, 3, 4, 2)), jax.export.symbolic_shape("h + 2")
    x = random((1, 6, 5, 4))
    exported = jax.export.export(jax.jit(lambda x: acl.conv2d(x, w)))(
        jax.ShapeDtypeStruct((1, height, 5, 4), np.float32)
    )
    assert_close(exported.call(x), acl.conv2d(x, w))
