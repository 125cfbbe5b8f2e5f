"""Cross-compiles the native code, and runs the NEON kernels under qemu-user."""

import functools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from acl_jax.backends.cpu.sources import declared_in
from tests.support import ROOT

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
BUILD = Path(os.environ.get("ACL_JAX_TEST_ARM_BUILD", ROOT / "build" / "arm"))
WITH_MATRICES, WITH_DOT, WITHOUT_DOT = "max", "cortex-a76", "cortex-a53"


def missing_tools():
    """Why nothing can be emulated here, if so."""
    missing = [tool for tool in (COMPILER, QEMU) if not shutil.which(tool)]
    packages = "Debian's g++-aarch64-linux-gnu and qemu-user"
    return f"no {' or '.join(missing)}; install {packages}" if missing else None


def build():
    """A build directory that is configured already keeps its compiler and flags."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cmake = functools.partial(subprocess.run, check=True, env={**os.environ, "PATH": path})
    if not (BUILD / "build.ninja").exists():
        options = f"-DCMAKE_CXX_COMPILER={COMPILER}", f"-DPython_EXECUTABLE={sys.executable}"
        cmake(["cmake", "-S", Path(__file__).parent, "-B", BUILD, "-G", "Ninja", *options])
    cmake(["cmake", "--build", BUILD, "--target", "runner", "--parallel", str(os.cpu_count())])


def _system_root():
    """Where the cross compiler keeps the loader and the libraries."""
    loader = [COMPILER, "-print-file-name=ld-linux-aarch64.so.1"]
    return Path(subprocess.check_output(loader, text=True).strip()).resolve().parents[1]


class Job:
    """The arrays in a job's words, as kernels/cpu/base/job.h lays them out."""

    OWNERS = "argument", "result", "held"

    def __init__(self, words):
        self.words, declared, rest = words, declared_in("base/job.h"), words.tobytes()

        def take(struct, count):
            nonlocal rest
            rows = declared.decode(struct, rest, count)
            rest = rest[rows.nbytes :]
            return rows

        (self.header,) = take("JobHeader", 1)
        self.memories = take("Memory", self.header["memories"])
        take("Stage", self.header["stages"])
        take("LaunchList", self.header["lists"])
        self.launches = take("LaunchEntry", self.header["launches"])


class Emulator:
    """One emulated processor. `runner.cc` describes what is said to it."""

    def __init__(self, model):
        self.model, self.ran, self._lock = model, set(), threading.Lock()
        self._start()

    def _start(self):
        libraries = (BUILD / "product" / f"acl_{name}.so" for name in ("cpu_neon", "lowering"))
        self._process = subprocess.Popen(
            [QEMU, "-cpu", self.model, "-L", _system_root(), BUILD / "runner", *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        vector_bytes, registers, *self.features = self._process.stdout.readline().decode().split()
        self.traits = int(vector_bytes), int(registers)
        self.kernels = self._process.stdout.readline().decode().split()

    def run(self, job, contents):
        """`contents` has the bytes of each of the job's memories. Its results are written."""
        written = np.int64(job.memories["owner"] == Job.OWNERS.index("result"))
        lists = [job.words, written, *contents]
        kernels = {self.kernels[number] for number in job.launches["kernel"]}
        with self._lock:
            for values in lists:
                self._process.stdin.write(np.int64(len(values)).tobytes() + values.tobytes())
            self._process.stdin.flush()
            for is_written, target in zip(written, contents, strict=True):
                if is_written and self._process.stdout.readinto(target) != len(target):
                    status = self.stop()
                    self._start()
                    raise RuntimeError(f"{kernels} ended with status {status} on {self.model}")
            self.ran |= kernels

    def stop(self):
        self._process.communicate()
        return self._process.returncode
