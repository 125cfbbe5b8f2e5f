"""pad, the space/batch pair and fill_border, beside XLA, PyTorch and a plain copy.

The fastest copy is the best of a jitted copy, NumPy's and PyTorch's.

Targets: 0.9x a copy, 1x every peer, and 1.8x XLA for reflect.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from benchmarks.harness import (
    Contender,
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table

SHAPES = [
    (1, 1080, 1920, 3),
    (16, 224, 224, 3),
    (8, 56, 56, 128),
    (32, 14, 14, 512),
    (8, 224, 224, 64),
]
torch = torch_module()


def _inputs(operator: str) -> Iterator[tuple[str, np.ndarray, str]]:
    for n, h, w, c in SHAPES:
        for layout, shape in ("NHWC", (n, h, w, c)), ("NCHW", (n, c, h, w)):
            for dtype in "float32", "uint8":
                name = f"{operator} {'x'.join(map(str, shape))} {layout} {dtype}"
                if selected(name):
                    yield name, random(shape, dtype), layout


def _report(table: Table, name: str, layout: str, contenders: dict[str, Contender]) -> None:
    """PyTorch's results are NCHW in shape, whatever their memory format."""
    ours = np.array(contenders["ours"]())
    require_agreement(name, ours, contenders["XLA"]())
    theirs = contenders["PyTorch"]()
    require_agreement(name, ours, theirs.permute(0, 2, 3, 1) if layout == "NHWC" else theirs)
    tensor = torch.from_numpy(ours)
    copies = {"jit copy": jitted(jnp.copy, ours), "NumPy copy": ours.copy, "clone": tensor.clone}
    times = race(contenders | copies)
    times["copy"] = min(times[copy] for copy in copies)
    peers = [ratio(times, peer) for peer in ("jit copy", "copy", "XLA", "PyTorch")]
    table.row(name, f"{ours.nbytes / 1e6:.1f}", milliseconds(times["ours"]), *peers)


def _tensor(x: np.ndarray, layout: str) -> Any:
    return torch.from_numpy(x).permute(0, 3, 1, 2) if layout == "NHWC" else torch.from_numpy(x)


def _pad(x: np.ndarray, layout: str, mode: str) -> dict[str, Contender]:
    widths = [(2, 2) if axis in "HW" else (0, 0) for axis in layout]
    tensor = _tensor(x, layout)
    return {
        "ours": jitted(lambda x: acl.pad(x, widths, mode), x),
        "XLA": jitted(lambda x: jnp.pad(x, widths, mode), x),
        "PyTorch": lambda: torch.nn.functional.pad(tensor, (2, 2, 2, 2), mode),
    }


def _space_batch(x: np.ndarray, layout: str, to_batch: bool) -> dict[str, Contender]:
    op = acl.space_to_batch if to_batch else acl.batch_to_space
    x = x if to_batch else np.array(acl.space_to_batch(x, 2, layout=layout))
    n, c, h, w = _tensor(x, layout).shape
    split, order, merged = {
        (True, "NHWC"): ((n, h // 2, 2, w // 2, 2, c), (2, 4, 0, 1, 3, 5), (-1, h // 2, w // 2, c)),
        (True, "NCHW"): ((n, c, h // 2, 2, w // 2, 2), (3, 5, 0, 1, 2, 4), (-1, c, h // 2, w // 2)),
        (False, "NHWC"): ((2, 2, -1, h, w, c), (2, 3, 0, 4, 1, 5), (-1, 2 * h, 2 * w, c)),
        (False, "NCHW"): ((2, 2, -1, c, h, w), (2, 3, 4, 0, 5, 1), (-1, c, 2 * h, 2 * w)),
    }[to_batch, layout]
    tensor, nchw = torch.from_numpy(x), (0, 3, 1, 2) if layout == "NHWC" else (0, 1, 2, 3)
    return {
        "ours": jitted(lambda x: op(x, 2, layout=layout), x),
        "XLA": jitted(lambda x: x.reshape(split).transpose(order).reshape(merged), x),
        "PyTorch": lambda: (
            tensor.reshape(split).permute(order).contiguous().view(merged).permute(nchw)
        ),
    }


def _donating(function: Any, x: np.ndarray) -> Contender:
    run, held = jax.jit(function, donate_argnums=0), [jnp.array(x) + 0]

    def step() -> Any:
        held[0] = run(held[0]).block_until_ready()
        return held[0]

    return step


def _fill_border() -> None:
    table = Table("fill_border on a donated 32 MB array", ["Case", "ms", "jitted copy", "XLA"])
    for layout, shape in (
        ("NHWC", (2, 256, 256, 64)),
        ("NCHW", (2, 64, 256, 256)),
        ("NHWC", (1, 1365, 2048, 3)),
    ):
        for mode in "constant", "replicate":
            if not selected(name := f"fill_border {mode} {'x'.join(map(str, shape))} {layout}"):
                continue
            x = random(shape)
            contenders = {
                key: _donating(
                    lambda x, b=backend, m=mode, o=layout: acl.fill_border(
                        x, 2, m, layout=o, backend=b
                    ),
                    x,
                )
                for key, backend in (("ours", "cpu"), ("XLA", "xla"))
            }
            require_agreement(name, np.array(contenders["ours"]()), np.array(contenders["XLA"]()))
            times = race(contenders | {"copy": jitted(jnp.copy, x)})
            table.row(name, milliseconds(times["ours"]), ratio(times, "copy"), ratio(times, "XLA"))


def _overhead() -> None:
    x, rois = random((1, 4, 4, 3)), np.float32([[0, 0, 0, 3, 3]])
    times = race(
        {
            "x + 1": jitted(lambda x: x + 1, x),
            "pad": jitted(lambda x: acl.pad(x, 1, "reflect"), x),
            "space_to_batch": jitted(lambda x: acl.space_to_batch(x, 2), x),
            "fill_border": jitted(lambda x: acl.fill_border(x, 1), x),
            "roi_pool": jitted(lambda x: acl.roi_pool(x, rois, 2), x),
        }
    )
    Table("A tiny jitted call, in microseconds", list(times)).row(
        *(f"{t * 1e6:.1f}" for t in times.values())
    )


def main() -> None:
    columns = ["Case", "MB", "ms", "jitted copy", "fastest copy", "XLA", "PyTorch"]
    table = Table("pad by 2 and space/batch with 2x2 blocks: our speed over each peer's", columns)
    for mode in "constant", "reflect":
        for name, x, layout in _inputs(f"pad {mode}"):
            _report(table, name, layout, _pad(x, layout, mode))
    for operator in "space_to_batch", "batch_to_space":
        for name, x, layout in _inputs(operator):
            _report(table, name, layout, _space_batch(x, layout, operator == "space_to_batch"))
    _fill_border()
    if selected("overhead"):
        _overhead()
