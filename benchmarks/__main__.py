"""`python -m benchmarks [name ...]` runs the named benchmarks, or all of them.

Each prints its tables and saves them in `benchmarks/results/`. With `BENCH_FILTER`, a regular
expression that picks rows, nothing is saved. `BENCH_ROUNDS` sets the rounds.
"""

import argparse
import importlib
from pathlib import Path

from benchmarks.report import record


def main() -> None:
    files = sorted(Path(__file__).parent.glob("bench_*.py"))
    known = [file.stem.removeprefix("bench_") for file in files]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(known)}")
    for name in names:
        record(name, importlib.import_module(f"benchmarks.bench_{name}").main)


if __name__ == "__main__":
    main()
