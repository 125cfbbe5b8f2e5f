"""`python -m tests.fuzz.graphs` judges `accelerate` on seeded random graphs, against float64."""

import argparse
import faulthandler
import itertools
import sys
import time
import traceback
import warnings

import jax

import tests.conftest  # noqa: F401  (makes compiling quick, and every replacement pay)

# isort: split
import acl_jax as acl
from tests.fuzz.graphs.families import FAMILIES
from tests.fuzz.graphs.trial import Trial

_HANG_SECONDS = 300
_CASES_PER_CACHE = 50


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.graphs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600, help="when to start no more cases")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--case", type=int, nargs="+", help="run only the cases with these numbers")
    names = [family.__name__ for family in FAMILIES]
    parser.add_argument("--only", nargs="+", choices=names, default=[], help="draw no other family")
    parser.add_argument("--show", action="store_true", help="print each case's jaxpr")
    options = parser.parse_args()
    warnings.simplefilter("ignore", acl.FallbackWarning)
    again = f"{parser.prog} --seed {options.seed} --backend {options.backend}"
    again += f" --only {' '.join(options.only)}" if options.only else ""

    deadline, count, failures = time.monotonic() + options.seconds, 0, []
    faulthandler.enable()
    for index in options.case or itertools.count():
        if time.monotonic() > deadline:
            break
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        trial, count = Trial(options.seed, index, options.only), count + 1
        print(index, trial.description, flush=True)  # first, so that a crash or a hang has a name
        if options.show:
            print(jax.make_jaxpr(trial.model)(next(iter(trial.inputs.values())), trial.weights))
        try:
            fault = trial.find_fault(options.backend)
        except Exception:
            fault = traceback.format_exc(-4)
        if fault:
            failures.append(f"{again} --case {index}")
            print(f"FAILED: {failures[-1]}\n{fault}", flush=True)
        if count % _CASES_PER_CACHE == 0:
            jax.clear_caches()
    print(f"{count} graphs; {len(failures)} failed", *failures, sep="\n")
    return bool(failures)


sys.exit(main())
