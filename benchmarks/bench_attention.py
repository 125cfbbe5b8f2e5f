"""`acl.attention` and its gradient, beside PyTorch's and `jax.nn`'s."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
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

torch = torch_module()

SHAPES = (1, 197, 12, 64), (1, 1370, 6, 64), (1, 4096, 2, 40)  # batch, tokens, heads, features


def _in_jax(attention: Callable[..., Any], qkv: Sequence[Any], is_gradient: bool) -> Contender:
    def gradient(*qkv: Any) -> Any:
        return jax.vjp(attention, *qkv)[1](qkv[0])

    return jitted(gradient if is_gradient else lambda *qkv: [attention(*qkv)], *qkv)


def _in_pytorch(qkv: Sequence[np.ndarray], is_causal: bool, is_gradient: bool) -> Contender:
    """On its own layout, with the heads before the tokens."""
    given = [torch.tensor(x.swapaxes(1, 2).copy(), requires_grad=is_gradient) for x in qkv]

    def run() -> Any:
        result = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=is_causal)
        return torch.autograd.grad(result, given, given[0]) if is_gradient else [result]

    return run


def main() -> None:
    table = Table("Attention, float32 (target: 1.1x PyTorch)", ["Work", "ms", "PyTorch", "XLA"])
    for is_gradient, shape, is_causal in itertools.product((False, True), SHAPES, (False, True)):
        name = "gradient of " * is_gradient + "causal " * is_causal + "x".join(map(str, shape))
        if not selected(name):
            continue
        qkv = [random(shape, seed=seed) for seed in range(3)]
        functions = {"ours": acl.attention, "XLA": jax.nn.dot_product_attention}
        contenders = {
            key: _in_jax(functools.partial(function, is_causal=is_causal), qkv, is_gradient)
            for key, function in functions.items()
        }
        contenders["PyTorch"] = _in_pytorch(qkv, is_causal, is_gradient)
        for ours, xla, theirs in zip(*(run() for run in contenders.values()), strict=True):
            require_agreement(name, ours, xla, 1e-4)
            require_agreement(name, ours, theirs.transpose(1, 2), 1e-4)
        times = race(contenders)
        table.row(name, milliseconds(times["ours"]), ratio(times, "PyTorch"), ratio(times, "XLA"))
