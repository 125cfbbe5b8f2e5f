"""Sets up JAX, and runs every test that takes `backend` on each back end and instruction set."""

import contextlib
import functools
import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

# The suite's time goes into compiling, which these make several times as quick.
_QUICK_COMPILERS = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0"
    " --xla_cpu_parallel_codegen_split_count=1"  # each part sets LLVM up again
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",  # they use MLIR
    "POCL_EXTRA_BUILD_FLAGS": "-cl-opt-disable",
    "POCL_WORK_GROUP_METHOD": "loops",
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
}
_IS_OPTIMIZED = bool(os.environ.get("ACL_JAX_TEST_OPTIMIZED"))
if not _IS_OPTIMIZED:
    os.environ.update(_QUICK_COMPILERS | dict(os.environ))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
# A cached program's name does not say how PoCL was set up.
_CACHE = "acl_jax_optimized_tests" if _IS_OPTIMIZED else "acl_jax_tests"
os.environ.setdefault("ACL_JAX_CACHE_DIR", os.path.join(tempfile.gettempdir(), _CACHE))

import acl_jax as acl  # noqa: E402
from acl_jax.backends.cpu import backend as cpu_backend  # noqa: E402
from acl_jax.backends.gpu import tuning_cache  # noqa: E402
from acl_jax.core.backend import backends  # noqa: E402
from acl_jax.graph import cost  # noqa: E402
from tests.support.executables import run_on_each  # noqa: E402

cost.every_layer_pays = True  # or `accelerate` would leave the tests' tiny layers to XLA

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("ACL_JAX_TEST_EXAMPLES", 12)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# With JAX_PLATFORMS=cuda,cpu arrays are on the GPU, so only tests with "cuda" in their name apply.
ON_CUDA = jax.default_backend() == "gpu"
GPU = "cuda" if ON_CUDA else "opencl"
if ON_CUDA:  # the references would otherwise multiply in TF32
    jax.config.update("jax_default_matmul_precision", "highest")
_IS_CPU_ONLY = bool(os.environ.get("ACL_JAX_TEST_CPU_ONLY"))  # under sanitizers and emulators
ISAS = [device.backend for device in acl.devices() if device.backend.startswith("cpu:")]
BACKENDS, FAMILIES = [*ISAS, GPU, "xla"], ["cpu", GPU, "xla"]


def four_devices(name, **options):
    """A mesh of CPU devices, which the `cuda` back end cannot use."""
    if name == "cuda":
        pytest.skip("needs four devices")
    return jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"), **options)


def require(backend):
    """Skips a test whose device is missing, unless the run was told that all must be present."""
    try:
        with acl.use_backend(backend):
            return backend
    except acl.BackendError as error:
        if os.environ.get("ACL_JAX_TEST_REQUIRE_DEVICES"):
            raise
        pytest.skip(str(error))


def available(backend):
    """The back end in a list, which is empty where `require` would skip."""
    with contextlib.suppress(pytest.skip.Exception):
        return [require(backend)]
    return []


def with_gles(names):
    """A module's own `backend` or `family` fixture, for operators that also have a shader."""

    @pytest.fixture(params=[*names, "gles"])
    def fixture(request):
        return require(request.param)

    return fixture


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every back end, and every instruction set."""
    return require(request.param)


@pytest.fixture(params=[*ISAS, GPU])
def native(request):
    """For comparing all of our kernels with `lax` itself."""
    return require(request.param)


@pytest.fixture(params=ISAS)
def isa(request):
    """For comparing the CPU kernels with `lax` itself."""
    return request.param


@pytest.fixture(params=FAMILIES)
def family(request):
    """Every back end once, for what does not depend on the instruction set."""
    return require(request.param)


@pytest.fixture(params=[GPU])
def gpu(request):
    """The back end that runs the kernels in kernels/opencl."""
    return require(request.param)


@pytest.fixture(params=["cpu"])
def isas():
    """Every instruction set, for a test that runs them in one program against one reference."""
    return ISAS


@pytest.fixture(params=["cpu" if _IS_CPU_ONLY else GPU])
def natives():
    """Like `isas`, with the GPU back end if it has a device."""
    return ([] if ON_CUDA else ISAS) + ([] if _IS_CPU_ONLY else available(GPU))


@pytest.fixture
def everywhere(natives):
    """Runs `function(*args, backend=...)` on each back end, with `xla` last, as one program."""
    return functools.partial(run_on_each, [*natives, "xla"])


@pytest.fixture
def everywhere_with_gles(natives):
    """Like `everywhere`, for operators that also have a shader."""
    shader = [] if ON_CUDA or _IS_CPU_ONLY else available("gles")
    return functools.partial(run_on_each, [*natives, *shader, "xla"])


@pytest.fixture
def like_a_gpu(gpu, monkeypatch):
    """The GPU back end, with the variants that a small GPU gets even if the device is a CPU."""
    backend = backends()[gpu]
    real = backend.target
    monkeypatch.setattr(backend, "target", lambda d: real(d).replace(is_cpu=False, units=1))
    jax.clear_caches()
    yield gpu
    jax.clear_caches()


@pytest.fixture
def choosing(monkeypatch):
    """`choosing(tile="...")` makes GPU planners take these candidates, as if they were tuned."""

    def choose(**chosen):
        monkeypatch.setattr(tuning_cache, "stored", lambda device, call: chosen)
        jax.clear_caches()

    yield choose
    jax.clear_caches()


@pytest.fixture
def opencl():
    return require("opencl")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def cpu_kernels(monkeypatch):
    """The kernels of the calls that have been compiled."""
    names, encode = [], cpu_backend.encode_job

    def note(device, launches, *args):
        names.extend(each.kernel for each in launches)
        return encode(device, launches, *args)

    monkeypatch.setattr(cpu_backend, "encode_job", note)
    return names
