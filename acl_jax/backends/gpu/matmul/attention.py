"""Plans attention and its gradients.

The heads are two more batch axes: the key heads, and the query heads that each of those serves.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.matmul.blocks import Block, Work, choose_block
from acl_jax.backends.gpu.matmul.matrices import QUAD, QUAD_BYTES, Matrices, split_batch
from acl_jax.backends.gpu.program import Program, divisor, divisors, element, largest_buffer
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer

_RANK = 3  # the axes of an operand after its batch axes
_Q, _K, _V, _BIAS = range(4)  # the operands that have gradients


class _Attention(NamedTuple):
    """A call, with the means to describe its arrays as matrices."""

    call: Call
    batch: tuple[int, ...]  # ends in the two axes of the heads

    @classmethod
    def of(cls, call: Call) -> _Attention:
        query_heads, key_heads, _ = map(len, call.options["heads"])
        return cls(call, (*call.result.shape[:-_RANK], key_heads, query_heads // key_heads))

    @property
    def queries(self) -> int:
        return int(self.call.operands[_Q].shape[-3])

    @property
    def keys(self) -> int:
        return int(self.call.operands[_K].shape[-3])

    @property
    def heads(self) -> int:
        """Of the queries, in the whole batch."""
        return math.prod(self.batch)

    def _steps(self, array: Operand) -> list[int]:
        """Along each of the batch axes before the heads, and the array's own three."""
        own = [step * (n > 1) for n, step in zip(array.shape, array.strides, strict=True)]
        return [0] * (len(self.batch) + 1 - len(own)) + own

    def tokens(self, array: Operand, heads: range | None = None) -> Matrices:
        """`[..., tokens, heads, features]`, with a row for each token."""
        *batch, token, head, _ = self._steps(array)
        heads = range(array.shape[-2]) if heads is None else heads
        step = head * heads.step
        by_head = (step, 0) if len(heads) == self.batch[-2] else (step * self.batch[-1], step)
        return Matrices(head * heads.start, (*batch, *by_head), token, 1)

    def operand(self, slot: int) -> Matrices:
        return self.tokens(self.call.operands[slot], self.call.options["heads"][slot])

    def entries(self, array: Operand | None) -> Matrices:
        """`[..., heads, rows, columns]`, which may broadcast."""
        if array is None:
            return Matrices(0, (0,) * len(self.batch), 0, 0)
        *batch, head, row, column = self._steps(array)
        return Matrices(0, (*batch, head * self.batch[-1], head), row, column)

    def program(self, file: str, block: Block) -> Program:
        q, _, v, _, mask = self.call.operands[:5]
        return Program.of(
            file,
            max(largest_buffer(self.call), self.heads * self.queries * q.shape[-1]),
            X=element(q.dtype),
            QUADS=q.shape[-1] % QUAD == 0 and v.shape[-1] % QUAD == 0,
            MASKED=mask is not None or self.call.options["scoring"].is_causal,
            **{name.upper(): value for name, value in block._asdict().items()},
        )

    def scores(self, work: Work, block: Block, rows_are_keys: bool) -> dict[str, object]:
        """The numbers of a `Scores`."""
        (q, _, _, bias, mask), scoring = self.call.operands[:5], self.call.options["scoring"]
        return {
            **divisors(pieces=ceil_div(work.features, block.width)),
            **divisors(row_blocks=ceil_div(work.rows, block.rows)),
            "rows": work.rows,
            "columns": work.columns,
            "features": q.shape[-1],
            "result_features": work.features,
            "has_bias": bias is not None,
            "has_mask": mask is not None,
            "is_causal": scoring.is_causal,
            "rows_are_keys": rows_are_keys,
            "scale": scoring.scale,
            "masked_score": -math.inf if scoring.zeroes_masked else scoring.masked_score,
        }


@implements("attention", why_unsupported=unless_dtype(*FLOATS), views="none")
def plan_attention(call: Call, target: Target) -> list[Launch]:
    attention, (q, k, v, bias, mask) = _Attention.of(call), call.operands
    work = Work(attention.heads, attention.queries, attention.keys, v.shape[-1])
    block = choose_block("block", work, target)
    source, statistics = attention.program("attention", block), call.results[-1]
    parts = split_batch(
        attention.batch,
        own=attention.operand(_Q),
        other=attention.operand(_K),
        summed=attention.operand(_V),
        bias=attention.entries(bias),
        mask=attention.entries(mask),
        result=attention.tokens(call.result),
        statistics=attention.entries(statistics if call.options["saves"] else None).transposed(),
    )
    buffers, launches = [q, k, v, bias or q, mask or q, statistics, call.result], []
    for members, batch, operands in parts:
        plan = {
            "statistics": operands.pop("statistics"),
            "scores": {"batch": batch, **operands, **attention.scores(work, block, False)},
            "saves": call.options["saves"],
            "zeroes_masked": call.options["scoring"].zeroes_masked,
        }
        items = block.count(work._replace(heads=members)) * block.items
        launches.append(Launch(source, "attend", items, buffers, plan, block.items))
    return launches


@implements("attention_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none")
def plan_attention_adjoint(call: Call, target: Target) -> list[Launch]:
    attention = _Attention.of(call)
    results = dict(zip(call.options["wanted"], call.results, strict=True))
    summaries = Buffer(QUAD_BYTES * attention.heads * attention.queries)
    # The bias gets its gradient along with q.
    slots = sorted({_Q if slot == _BIAS else slot for slot in results})
    gradients = [
        launch
        for slot in slots
        for launch in _plan_gradient(attention, slot, results, summaries, target)
    ]
    return [*_plan_summaries(attention, gradients[0].program, summaries), *gradients]


def _summaries(attention: _Attention) -> Matrices:
    """In quads, with a row for each query."""
    *batch, key_heads, served = attention.batch
    shape = *batch, key_heads * served, attention.queries, 1
    return attention.entries(Operand.fresh(shape, "float32"))


def _plan_summaries(attention: _Attention, source: Program, summaries: Buffer) -> list[Launch]:
    result, statistics, cotangent = attention.call.operands[-3:]
    parts = split_batch(
        attention.batch,
        result=attention.tokens(result),
        cotangent=attention.tokens(cotangent),
        statistics=attention.entries(statistics).transposed(),
        summaries=_summaries(attention),
    )
    plan = {
        "queries": divisor(attention.queries),
        "features": result.shape[-1],
        "zeroes_masked": attention.call.options["scoring"].zeroes_masked,
    }
    buffers = [result, cotangent, statistics, summaries]
    return [
        Launch(
            source,
            "summarize_queries",
            members * attention.queries,
            buffers,
            {"batch": batch, **operands, **plan},
        )
        for members, batch, operands in parts
    ]


def _plan_gradient(
    attention: _Attention, slot: int, results: dict[int, Operand], summaries: Buffer, target: Target
) -> list[Launch]:
    """The gradient of q, k or v, from scores that have a row for each of its tokens."""
    call, rows_are_keys = attention.call, slot != _Q
    q, k, v, bias, mask, _, _, cotangent = call.operands
    bias_gradient = None if rows_are_keys else results.get(_BIAS)
    result = results.get(slot) or Operand.fresh((*attention.batch[:-2], *q.shape[-_RANK:]), q.dtype)
    output: Argument = result if slot in results else Buffer(result.nbytes)

    sides = [(q, cotangent), (k, v)]
    (own, own_values), (other, other_values) = sides[::-1] if rows_are_keys else sides
    tokens = {
        "own": own,
        "other": other,
        "own_values": own_values,
        "other_values": other_values,
        "summed": cotangent if slot == _V else other,
    }
    matrices = {name: attention.tokens(x) for name, x in (tokens | {"result": result}).items()}
    entries = {"bias": bias, "mask": mask, "bias_gradient": bias_gradient}
    by_query = {name: attention.entries(x) for name, x in entries.items()}
    for name, each in (by_query | {"summaries": _summaries(attention)}).items():
        matrices[name] = each.transposed() if rows_are_keys else each

    shape, repeats = attention.batch, 1
    if rows_are_keys:  # these gradients add up over the query heads that a key head serves
        shape, repeats = shape[:-1], shape[-1]
        matrices = {
            n: m._replace(batch=m.batch[:-1], repeat=m.batch[-1]) for n, m in matrices.items()
        }
    work = Work(math.prod(shape), own.shape[-3], other.shape[-3], result.shape[-1])
    block = choose_block("key block" if rows_are_keys else "block", work, target)
    source = attention.program("attention_adjoint", block)
    buffers = [*tokens.values(), bias or q, mask or q, summaries, bias_gradient or output, output]

    launches = []
    for members, batch, operands in split_batch(shape, **matrices):
        extra = "own_values", "other_values", "summaries", "bias_gradient"
        plan = {
            **{name: operands.pop(name) for name in extra},
            "scores": {"batch": batch, **operands, **attention.scores(work, block, rows_are_keys)},
            "value_features": v.shape[-1],
            "repeats": repeats,
            "is_of_values": slot == _V,
            "writes_bias": bias_gradient is not None,
            "factor": 1.0 if slot == _V else call.options["scoring"].scale,
        }
        items = block.count(work._replace(heads=members)) * block.items
        launches.append(Launch(source, "attention_gradient", items, buffers, plan, block.items))
    return launches
