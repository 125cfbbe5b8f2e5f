"""`python -m tests.fuzz` compares every back end with `xla` on seeded random calls."""

import argparse
import collections
import faulthandler
import itertools
import sys
import time

import jax

import acl_jax as acl
from acl_jax.backends.gpu import program
from tests.conftest import ON_CUDA  # which also sets up JAX and PoCL to compile quickly
from tests.fuzz.trial import Trial

_HANG_SECONDS = 300


def available():
    """Arrays are on the GPU if JAX has one, and only `cuda` runs there."""
    names = [device.backend for device in acl.devices() if device.backend != "xla"]
    return [name for name in names if (name == "cuda") == ON_CUDA]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the index of the first case")
    parser.add_argument("--count", type=int, help="how many cases to run at most")
    parser.add_argument("--seconds", type=float, default=600, help="when to start no more cases")
    parser.add_argument("--backends", nargs="+", help="by default, every one that is usable")
    parser.add_argument("--only", nargs="+", help="names of functions in tests/fuzz/cases.py")
    parser.add_argument("--wide", action="store_true", help="GPU kernels use 64-bit indices")
    options = parser.parse_args()
    if options.wide:
        program.WIDE_FROM = 0
    backends, deadline = options.backends or available(), time.monotonic() + options.seconds
    again = (
        f"python -m tests.fuzz{' --wide' * options.wide} --seed {options.seed} --count 1 --first"
    )
    print(f"comparing {' '.join(backends)} with xla. To repeat a case: {again} INDEX")

    faulthandler.enable()
    compared, failures = collections.Counter(), []
    for index in itertools.islice(itertools.count(options.first), options.count):
        if time.monotonic() > deadline:
            break
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        trial = Trial(options.seed, index)
        if options.only and trial.family.__name__ not in options.only:
            continue
        print(index, trial, flush=True)  # first, so that a crash or a hang has a name
        for backend, fault in trial.check(backends):
            compared[backend] += 1
            if fault:
                failures.append(f"{again} {index} --backends {backend}")
                print(f"FAILED: {failures[-1]}\n{fault[:1000]}", flush=True)
        if index % 50 == 0:
            jax.clear_caches()
    print(f"compared {dict(compared)}; {len(failures)} failed", *failures, sep="\n")
    return bool(failures) or not compared


sys.exit(main())
