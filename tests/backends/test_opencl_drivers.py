"""Drivers that are wrong, limited or strict: which are refused, and that the rest work."""

import json
import re
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.__main__ import main
from acl_jax.backends.gpu.backend import plan_launches
from acl_jax.backends.gpu.conv.tiles import choose_cut
from acl_jax.backends.gpu.known_answers import known_answers
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.gpu.tiling import Product
from acl_jax.backends.opencl import devices, programs, verdicts
from tests.backends.fakes import build_fake
from tests.support import assert_same, run_python
from tests.support.gpu_programs import GPU, NVIDIA

pytestmark = pytest.mark.usefixtures("opencl")


def use_opencl():
    jax.clear_caches()
    assert_same(acl.pad(np.ones(1, "f4"), 1, backend="opencl"), np.array([0, 1, 0], "f4"))


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Gives the verdicts an empty folder. Calling it forgets them, as a new process would."""
    monkeypatch.setattr(verdicts, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "_verdicts", {})
    return verdicts._verdicts.clear


@pytest.fixture
def checks(restart, monkeypatch):
    """Has an entry for each time that a driver is tried, which it passes at once."""
    tried = []
    monkeypatch.setattr(verdicts, "_wrong_answers", lambda session: tried.append(session) or [])
    return tried


def miscompile(patch):
    """Makes `t[l] = f(t[l])` lose every lane but the first, as Mesa 25.0's rusticl does."""
    source = Program.source
    lossy = r"totals[l] = l ? nothing() : accumulate("

    def broken(program, language):
        return re.sub(r"totals\[l\] = accumulate\(", lossy, source(program, language))

    patch.setattr(Program, "source", broken)


def test_a_miscompiling_driver_is_refused(restart, monkeypatch):
    refusal = re.escape(devices.session("0").identity) + r".* wrong answers.*pool.*Update it"
    with monkeypatch.context() as patch:
        miscompile(patch)
        with pytest.raises(acl.BackendError, match=refusal):
            use_opencl()
    restart()
    with pytest.raises(acl.BackendError, match=refusal):  # by the stored verdict
        use_opencl()
    assert "opencl:0" not in [device.backend for device in acl.devices()]


@pytest.mark.slow
def test_check_reports_a_wrong_driver_and_replaces_its_verdict(restart, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["acl_jax", "--check"])
    with monkeypatch.context() as patch:
        miscompile(patch)
        with pytest.raises(SystemExit, match="1"):
            main()
    report = capsys.readouterr().out
    assert re.search(r"FAILED: .*pool has \d+ of \d+ values wrong", report)
    assert devices.session("0").identity in report and f"JAX {jax.__version__}" in report
    main()
    assert re.search(r"opencl:0 .*\n.*\n +passed", capsys.readouterr().out)
    restart()
    use_opencl()


@pytest.mark.parametrize(("is_cpu", "pooling"), [(True, "bands"), (False, "rolling")])
def test_the_known_answers_reach_the_devices_pooling_kernels(is_cpu, pooling):
    launches = []
    for known in known_answers():
        target = GPU.replace(is_cpu=is_cpu, settings=known.settings)
        launches += plan_launches(known.call(), target, lambda launch: GPU.largest_group)[0]
    with_lanes = {each.kernel for each in launches if ("LANES", 4) in each.program.macros}
    assert with_lanes == {f"separable_{pooling}", "separable_windows"}
    assert len({each.program for each in launches}) <= 4  # every new user waits for these


@pytest.mark.slow
def test_the_known_answers_hold_for_the_kernels_of_a_gpu(monkeypatch):
    session = devices.session("0")
    monkeypatch.setattr(session, "target", session.target.replace(is_cpu=False))
    assert verdicts._wrong_answers(session) == []


def test_each_driver_is_tried_once(checks, restart, monkeypatch):
    for _ in range(2):
        use_opencl()
        restart()
    assert len(checks) == 1
    monkeypatch.setattr(devices.session("0"), "identity", "a newer driver")
    use_opencl()
    assert len(checks) == 2


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[" * 10**5, b'{"version": 1, "wrong": 3}', b'{"version": 2, "wrong": ["a"]}'],
    ids=["empty", "binary", "nested", "mistyped", "newer"],
)
def test_a_damaged_verdict_is_replaced(damage, checks, restart, tmp_path):
    use_opencl()
    (file,) = (tmp_path / "verdicts").iterdir()
    file.write_bytes(damage)
    restart()
    use_opencl()
    assert len(checks) == 2 and json.loads(file.read_text())["wrong"] == []


def test_an_unwritable_verdict_lasts_for_the_process(checks, tmp_path, caplog):
    (tmp_path / "verdicts").touch()
    use_opencl()
    use_opencl()
    assert len(checks) == 1 and "ACL_JAX_CACHE_DIR" in caplog.text


def fake_gpu(name, platform="Vendor", **changes):
    fields = {
        **{"name": name, "vendor": "", "int_ptr": name, "type": 4, "available": True},
        **{"version": "OpenCL 3.0", "driver_version": "26.1.0", "compiler_available": True},
        **{"profile": "FULL_PROFILE", "extensions": ""},
    }
    return SimpleNamespace(platform=SimpleNamespace(name=platform, version=""), **fields | changes)


@pytest.fixture
def install(monkeypatch):
    """`install(platform, *devices)` makes those all that the machine has."""
    cl = devices.driver().cl

    def install(name, *found):
        platform = SimpleNamespace(name=name, get_devices=lambda: found)
        monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
        driver = devices._open_driver.__wrapped__()
        monkeypatch.setattr(devices, "driver", lambda: driver)

    return install


@pytest.mark.parametrize(
    ("unusable", "why"),
    [
        (fake_gpu("old", "Clover", version="OpenCL 1.1 Mesa 22.3.6"), "need OpenCL 1.2"),
        (fake_gpu("old", profile="EMBEDDED_PROFILE"), "no 64-bit integers"),
        (fake_gpu("old", compiler_available=False), "no compiler"),
        (fake_gpu("old", "rusticl", driver_version="22.3.6"), "Mesa 22.3.6 computes wrong answers"),
    ],
)
def test_a_device_that_cannot_run_the_kernels_is_passed_over(unusable, why, install):
    usable = fake_gpu("new", "rusticl", profile="EMBEDDED_PROFILE", extensions="cles_khr_int64")
    install("Vendor", unusable, usable)
    assert [d.name for d in acl.devices() if "opencl" in d.backend] == ["new, rusticl"]
    assert devices.driver().devices[devices.find("")] is usable
    with pytest.raises(acl.BackendError, match=f"old, .* cannot be used: .*{why}.*RUSTICL_ENABLE"):
        acl.pad([1], 1, backend="opencl:old")


@pytest.mark.parametrize(
    ("platform", "remedy"),
    [("Portable Computing Language", "POCL_CACHE_DIR"), ("rusticl", "RUSTICL_ENABLE")],
)
def test_a_driver_without_devices_has_its_own_remedy(platform, remedy, install):
    with pytest.raises(acl.BackendError, match=remedy):
        install(platform)


def test_a_kernel_that_cannot_be_created_is_a_backend_error():
    program = Program.of("lookup", 1)
    with pytest.raises(acl.BackendError, match="could not build missing"):
        programs.build_kernel(devices.session("0"), program, "missing")


@pytest.mark.optimized
def test_denormals_count_as_zero(gpu):
    if gpu == "opencl" and "NVIDIA" in devices.session("0").name:
        pytest.skip("this driver keeps them in `fma`, whatever it is asked")
    x, w = np.full((1, 2, 2, 4), 1e-39, "f4"), np.full((1, 1, 4, 4), 1e30, "f4")
    assert not np.any(acl.conv2d(x, w, backend=gpu))


def test_default_tiles_are_small_unless_the_gpu_is_nvidias():
    product = Product(rows=1 << 16, columns=256, depth=1024, groups=1)
    assert choose_cut(product, GPU).tile[2:4] == (4, 4)
    assert choose_cut(product, NVIDIA).tile[2:4] == (8, 8)


@pytest.mark.slow
def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    home = str(tmp_path / "file" / "home")
    script = "import acl_jax as acl; print(acl.pad([7], 1, backend='opencl'))"
    printed = run_python(script, HOME=home, XDG_CACHE_HOME=home, POCL_CACHE_DIR=str(tmp_path))
    assert printed.strip() == "[0 7 0]"


@pytest.mark.slow
def test_overlapping_arguments_on_a_driver_that_copies_them(tmp_path):
    script = """
        import ctypes, sys, jax, numpy as np, acl_jax as acl
        from acl_jax.backends.abi import native
        from acl_jax.backends.opencl import devices

        devices.session("0").shares_host_memory = True
        assert native.handlers().acl_opencl_load(sys.argv[1].encode())
        memory = np.empty(4096, "f4")
        aligned = memory[-memory.ctypes.data % 64 // 4 :]  # or JAX would copy it
        batch = aligned[: 4 * 4 * 8 * 8].reshape(4, 4, 8, 8)
        batch[:] = np.random.default_rng(0).integers(-3, 4, batch.shape)
        pairs = (batch[:1], batch), (batch, batch[:1]), (batch[:-1], batch[1:]), (batch, batch)
        for x, w in pairs:
            got = jax.jit(lambda x, w: acl.conv2d(x, w, backend="opencl"))(x, w)
            windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))
            np.testing.assert_array_equal(got, np.einsum("nyxchw,hwcf->nyxf", windows, w))
        print(ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "copies").value)
    """
    real = devices.driver().cl._cl.__file__
    fake = build_fake("copying_opencl", tmp_path, "-Wl,--no-as-needed", real)
    # Each call may give the driver only one buffer over the array's memory.
    assert run_python(script, fake, JAX_PLATFORMS="cpu").strip() == "4"
