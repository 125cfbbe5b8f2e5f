"""Arrays on the OpenCL device: transfers, donation, the host's part, and what can go wrong."""

import concurrent.futures
import gc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import acl_jax as acl
from acl_jax.backends.opencl import devices, programs
from tests.support.processes import run_python

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("x", [X, X.T, X[:, ::-1, ::2], X[:0], np.float32(3), X > 5, X * 1j])
def test_transfers(device, x):
    placed = jax.device_put(x, device)
    assert placed.devices() == {device}
    np.testing.assert_array_equal(placed, x)
    np.testing.assert_array_equal(jax.device_put(placed, jax.devices("cpu")[0]), x)
    np.testing.assert_array_equal(jax.device_put(jnp.asarray(x), device).copy(), x)


def test_the_default_device_stays(device):
    assert jax.default_backend() == "cpu"
    assert device in jax.devices("opencl")


@pytest.mark.parametrize("name", ["cpu", 3, "opencl:no such device"])
def test_bad_names(device, name):
    with pytest.raises((acl.ValidationError, acl.BackendError), match=r"opencl|OpenCL"):
        acl.jax_device(name)


def test_donation_overwrites_only_what_was_given_up(device):
    update = jax.jit(lambda x, i: x.at[i].set(-1), donate_argnums=0)
    host = np.ones(1 << 12, np.float32)
    x = jax.device_put(host, device)
    same = jax.jit(lambda x: x)(x)
    y = update(update(x, 0), 1)
    assert x.is_deleted()
    assert (y.sum(), same.sum(), host.sum()) == (host.size - 4, host.size, host.size)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        update(x, 0)


def test_memory_is_flat(device):
    step = jax.jit(lambda x: (x * 0.5 + 1).at[0].add(x.sum() * 0), donate_argnums=0)
    x, readings = jax.device_put(X, device), []
    for _ in range(2):
        for _ in range(500):
            x = step(x)
        gc.collect()
        readings.append([device.memory_stats()[key] for key in ("bytes_in_use", "pool_bytes")])
    assert readings[1] <= readings[0]
    np.testing.assert_allclose(x, 2)


def test_eight_threads(device):
    def work(number):
        x = jax.device_put(X + number, device)
        for _ in range(30):
            x = jax.jit(lambda x: x + number)(x) if number % 4 == 0 else x + number
        return np.asarray(x)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for number, result in enumerate(threads.map(work, range(8))):
            np.testing.assert_array_equal(result, X + 31 * number)


def test_eager_operations_share_one_program(device):
    x = jax.device_put(X, device) + 1
    built = programs.build_program.cache_info().currsize
    y = jnp.where(x > 3, jnp.exp(-x), x.astype(int) // 2).T[1:] * jnp.arange(2, device=device)
    assert y.shape == (3, 3, 2)
    assert programs.build_program.cache_info().currsize == built


def test_the_host_runs_what_has_no_kernel_and_says_so_once(device, agrees):
    matrix = jax.device_put(np.diag(np.float32([3, 1, 2])), device)
    with pytest.warns(acl.FallbackWarning, match="leaves eigh to the host"):
        np.testing.assert_allclose(jnp.linalg.eigvalsh(matrix), [1, 2, 3])
    with warnings.catch_warnings(action="error"):
        jnp.linalg.eigvalsh(matrix[:2, :2])
    square = X[0, :, :3] + 9 * np.eye(3, dtype=np.float32)
    agrees(lambda a: (jnp.linalg.inv(a) + 1, abs(jnp.fft.fft(a))), square, on_host=True)


def test_float64_on_a_device_without_it(device, monkeypatch):
    monkeypatch.setattr(devices.session(str(device.id)), "has_doubles", False)
    with jax.enable_x64(), pytest.warns(acl.FallbackWarning, match="has no float64"):
        found = jnp.sqrt(jax.device_put(X + np.float64(1e-12), device))
    np.testing.assert_array_equal(found, np.sqrt(X + np.float64(1e-12)))


def test_callbacks_run_in_order(device, capsys):
    seen = []

    def step(total, x):
        jax.debug.print("at {}", x, ordered=True)
        lax.cond(x > 1, lambda: io_callback(lambda x: seen.append(int(x)), None, x), lambda: None)
        return total + jax.pure_callback(np.square, x, x), None

    with jax.default_device(device):
        assert jax.jit(lambda: lax.scan(step, 0, jnp.arange(4))[0])() == 14
    jax.effects_barrier()
    assert capsys.readouterr().out.split()[1::2] == list("0123")
    assert seen == [2, 3]


def test_checkify(device):
    error, _ = jax.jit(checkify.checkify(jnp.log, checkify.float_checks))(
        jax.device_put(-X, device)
    )
    assert "nan" in error.get()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.pure_callback(lambda x: 1 // 0, x, x), "ZeroDivisionError"),
        (lambda x: jax.pure_callback(np.sum, x, x), r"returned float32\[\] in place of"),
        (lambda x: jax.ffi.ffi_call("theirs", x)(x), "custom call 'theirs'"),
        (lambda x: jnp.broadcast_to(x, (2**35, *x.shape)) + 1, "out of memory"),
        (lambda x: acl.pad(x, 1, backend="cpu"), "arrays on a cpu device"),
    ],
)
def test_errors_leave_the_device_usable(device, function, message):
    x = jax.device_put(X, device)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError, acl.BackendError), match=message):
        jax.jit(function)(x).block_until_ready()
    np.testing.assert_array_equal(x + 1, X + 1)


def test_an_exported_function_is_portable(device):
    def function(x):
        return jax.nn.sigmoid(acl.pad(x, 1)).cumsum(0).argmax(1)

    exported = jax.export.export(jax.jit(function), platforms=["opencl", "cpu"])(X)
    np.testing.assert_array_equal(exported.call(jax.device_put(X, device)), function(X))


class TestProcesses:
    @pytest.mark.parametrize("platforms", ["opencl", "opencl,cpu"])
    def test_an_unchanged_program(self, device, platforms):
        script = """
            import jax, jax.numpy as jnp
            x = jnp.arange(4.0) * 2
            print(x.device.platform, x.sum())
            for _ in range(300):
                x = x + 1  # still running at the exit
        """
        assert run_python(script, JAX_PLATFORMS=platforms).split() == ["opencl", "12.0"]

    def test_not_asking_costs_nothing(self):
        script = """
            import sys, jax
            jax.numpy.ones(2)
            print("acl_jax" in sys.modules)
            import acl_jax
            print("pyopencl" in sys.modules, jax.default_backend())
        """
        assert run_python(script, JAX_PLATFORMS="cpu").split() == ["False", "False", "cpu"]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            ("sys.modules['pyopencl'] = None", "pyopencl cannot be imported"),
            ("del jax._src.xla_bridge._nonexperimental_plugins", "does not work with jaxlib"),
        ],
    )
    def test_asking_in_vain(self, device, damage, message):
        script = f"""
            import sys, jax, acl_jax as acl
            jax.numpy.ones(1)
            {damage}
            for _ in range(2):
                try:
                    acl.jax_device()
                except acl.BackendError as error:
                    print(error)
            print(acl.pad(jax.numpy.ones(1), 1))
        """
        *errors, result = run_python(script, JAX_PLATFORMS="cpu").splitlines()
        assert [message in error for error in errors] == [True, True]
        assert result == "[0. 1. 0.]"

    @pytest.mark.slow
    def test_fork(self, device):
        script = """
            import os, jax, numpy as np, acl_jax as acl
            add = jax.jit(lambda x: x + 1)
            x = add(jax.device_put(np.ones(2, "f"), acl.jax_device()))
            if os.fork() == 0:
                for attempt in add, np.asarray:
                    try:
                        attempt(x)
                    except Exception as error:
                        print("forked" in str(error), flush=True)
                os._exit(0)
            os.wait()
            print(add(x).sum())
        """
        assert run_python(script, JAX_PLATFORMS="cpu").split() == ["True", "True", "6.0"]

    @pytest.mark.slow
    def test_two_devices(self, device):
        script = """
            import jax, numpy as np, acl_jax as acl
            second = acl.jax_device("opencl:1")
            x = jax.device_put(jax.device_put(np.ones(4, "f"), acl.jax_device()) + 1, second) * 2
            print(x.device == second, x.sum())
            mesh = jax.sharding.Mesh(jax.devices("opencl")[:2], "x")
            try:
                jax.device_put(np.ones(4, "f"), jax.NamedSharding(mesh, jax.P("x"))) + 1
            except Exception as error:
                print("sharded over several" in str(error))
        """
        if "Portable" not in device.device_kind:
            pytest.skip("needs PoCL, which can offer two devices")
        printed = run_python(script, JAX_PLATFORMS="cpu", POCL_DEVICES="pthread pthread")
        assert printed.split() == ["True", "16.0", "True"]
