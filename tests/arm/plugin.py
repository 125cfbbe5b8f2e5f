"""With `pytest -p tests.arm.plugin`, this machine has `cpu:neon` and `cpu:portable`.

The real planners plan for the Arm library, and each custom call that they emit becomes a callback
to the emulator. Any test of values can run this way. `--arm-cpu` names the processor.
"""

import os

import jax
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

from acl_jax.backends.cpu import backend, isa
from acl_jax.core import lowering
from tests import support
from tests.arm import emulator

_NEON = isa.NAMES.index("neon")
_BACKEND_FIXTURES = "backend", "engine", "family", "gpu", "isa", "native"
_JUNK = 0xFB  # in results, so that what a kernel fails to write is noticed


class Machine:
    """Stands in for the native libraries wherever the `cpu` back end meets them."""

    def __init__(self, patch, model):
        self.emulators, self._emitted = {}, []
        self.use(model)
        self._load, self._ffi_call, self._run_words = isa.load, jax.ffi.ffi_call, backend.run_words
        self._custom_calls, self._is_partitioned = support.custom_calls, lowering.is_partitioned
        patch.setenv("ACL_JAX_EMBED_WEIGHTS", "1")
        patch.delenv("ACL_JAX_ISA", raising=False)
        for name in "built", "supported":
            patch.setattr(isa, name, lambda: ("portable", "neon"))
        patch.setattr(isa, "cpu_has", lambda feature: feature in self.processor.features)
        patch.setattr(isa, "load", self.load)
        patch.setattr(jax.ffi, "ffi_call", self.ffi_call)
        patch.setattr(support, "custom_calls", self.custom_calls)
        patch.setattr(lowering, "is_partitioned", self.is_partitioned)
        patch.setattr(backend, "run_words", self.run_words)

    def use(self, model):
        """Programs that are lowered from now on are planned for this processor, and run on it."""
        if model not in self.emulators:
            self.emulators[model] = emulator.Emulator(model)
        self.processor = self.emulators[model]

    def load(self, name):
        return isa.Isa(name, *self.processor.traits) if name == "neon" else self._load(name)

    def is_partitioned(self, context):
        if self._is_partitioned(context):
            pytest.skip("a partitioned program loses its callbacks, so it cannot be emulated")
        return False

    def run_words(self, words, arrays):
        job = emulator.Job(words)
        if job.header["isa"] != _NEON:
            return self._run_words(words, arrays)
        self.processor.run(job, list(map(_bytes, arrays)))
        return True

    def ffi_call(self, target, shapes, **options):
        def emit(*arrays, **attributes):
            job = emulator.Job(attributes["plan"]) if target.startswith("acl_cpu_") else None
            if job is None or job.header["isa"] != _NEON:
                return self._ffi_call(target, shapes, **options)(*arrays, **attributes)
            self._emitted.append(target)
            aliases = options["input_output_aliases"]
            handler = _handler(self.processor, job, aliases)
            return buffer_callback(handler, shapes, input_output_aliases=aliases)(*arrays)

        return emit

    def custom_calls(self, function, *args):
        """Names each callback after its kernel, in the order in which they were lowered."""
        jax.clear_caches()
        self._emitted.clear()
        targets, emitted = self._custom_calls(function, *args), iter(self._emitted)
        return [next(emitted, name) if "callback" in name else name for name in targets]


def _bytes(array):
    return np.asarray(array).reshape(-1).view(np.uint8)


def _handler(processor, job, aliases):
    """What lowering/cpu/handler.cc does."""

    def handle(_, results, *arguments):
        owners = [list(map(_bytes, group)) for group in (arguments, results)]
        for index, result in enumerate(owners[1]):
            if index not in aliases.values():
                result.fill(_JUNK)
        parts = job.memories[["owner", "number", "offset", "bytes"]].tolist()
        processor.run(job, [owners[kind][i][start:][:size] for kind, i, start, size in parts])

    return handle


_PATCH, _MACHINE = pytest.MonkeyPatch(), pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--arm-cpu", default=emulator.WITH_DOT, help="a model that qemu knows")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    """Comes before tests/conftest.py lists the instruction sets."""
    if reason := emulator.missing_tools():
        if os.environ.get("ACL_JAX_TEST_REQUIRE_DEVICES"):
            raise pytest.UsageError(reason)
        return
    emulator.build()
    early_config.stash[_MACHINE] = Machine(_PATCH, early_config.known_args_namespace.arm_cpu)


def pytest_collection_modifyitems(items):
    """Leaves the other back ends' turns to `make test`."""

    def is_ours(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        names = (parameters[name] for name in _BACKEND_FIXTURES if name in parameters)
        return all(name.split()[0] in ("cpu", "cpu:neon") for name in names)

    items[:] = filter(is_ours, items)


def pytest_runtest_setup(item):
    if _MACHINE not in item.config.stash:
        pytest.skip(emulator.missing_tools())


def pytest_unconfigure(config):
    _PATCH.undo()
    if _MACHINE in config.stash:
        for processor in config.stash[_MACHINE].emulators.values():
            processor.stop()


@pytest.fixture
def machine(request):
    yield request.config.stash[_MACHINE]
    request.config.stash[_MACHINE].use(request.config.option.arm_cpu)
