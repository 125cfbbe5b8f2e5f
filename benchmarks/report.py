"""Prints a benchmark's tables as Markdown, and saves them as `results/<name>.md`."""

from __future__ import annotations

import datetime
import os
import platform
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import acl_jax as acl
from benchmarks.harness import ROUNDS, machine

FOLDER = Path(__file__).with_name("results")
_SETTINGS = ("ACL_JAX_", "BENCH_", "ONEDNN_", "XLA_FLAGS")  # variables that change the figures
_LIBRARIES = ("acl_jax", "jax", "torch", "torchvision", "onnxruntime", "openvino", "cv2")

_lines: list[str] = []  # what the running benchmark has reported


def note(text: str) -> None:
    """Reports a paragraph."""
    _report(f"\n{text}")


class Table:
    """Reports a table, a row at a time."""

    rows_reported = 0  # by all the tables of the running benchmark

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        note(f"## {title}\n")
        _report_cells(columns)
        _report_cells(["---"] * len(columns))

    def row(self, *cells: object) -> None:
        _report_cells(cells)
        Table.rows_reported += 1


def record(name: str, benchmark: Callable[[], None]) -> None:
    """Runs a benchmark and saves its report, unless it fails, is filtered or measures nothing."""
    _lines.clear()
    Table.rows_reported = 0
    print(f"\n{name}: {machine()}")
    benchmark()
    if os.environ.get("BENCH_FILTER") or not Table.rows_reported:
        return
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{name}.md"
    path.write_text("\n".join([*_heading(name), *_lines, ""]), encoding="utf-8")
    print(f"\nSaved {path}")


def _heading(name: str) -> list[str]:
    settings = [
        f"{variable}={shlex.quote(value)}"
        for variable, value in sorted(os.environ.items())
        if variable.startswith(_SETTINGS)
    ]
    gpus = dict.fromkeys(device.name for device in acl.devices() if device.kind == "gpu")
    versions = [f"{n} {sys.modules[n].__version__}" for n in _LIBRARIES if n in sys.modules]
    return [
        f"# {name}\n",
        f"- Command: `{' '.join([*settings, 'python -m benchmarks', name])}` ({ROUNDS} rounds)",
        f"- Date: {datetime.date.today()}",
        f"- Hardware: {'; '.join([machine(), *gpus])}",
        f"- Versions: Python {platform.python_version()}, {', '.join(versions)}",
    ]


def _report_cells(cells: Sequence[object]) -> None:
    _report(f"| {' | '.join(map(str, cells))} |")


def _report(line: str) -> None:
    print(line, flush=True)
    _lines.append(line)
