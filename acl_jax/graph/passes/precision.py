"""What a model's own equations say of precision, and the casts that a bfloat16 model can spare."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from acl_jax.core.choice import FACTORS_ONLY
from acl_jax.graph.builder import Builder
from acl_jax.graph.layers import Attention, Layer, Pool, Standardization
from acl_jax.graph.nodes import Equation, Graph, Node, Value
from acl_jax.ir.primitives import RESHAPES

_TAKE_ANY_FLOATS = Attention, Pool, Standardization


def stated_precision(*products: Node) -> str | None:
    """The lowest that these convolutions or `dot_general`s accept, as `Layer.precision` has it."""
    given = (node.params["precision"] for node in products)
    words = {word for each in given for word in (each if isinstance(each, tuple) else [each])}
    if words & {lax.Precision.HIGHEST, lax.DotAlgorithmPreset.F32_F32_F32}:
        return "float32"
    if all(x.dtype == jnp.bfloat16 for node in products for x in node.operands):
        return FACTORS_ONLY
    return "bfloat16_3x" if lax.Precision.HIGH in words else None


def skip_bfloat16_casts(graph: Graph) -> Graph:
    """Lets layers hand their float32 results straight on, where the model has them in bfloat16.

    XLA's casts would end a run of layers. A product rounds its input again, so a tensor that only
    products read is still stored in bfloat16 (`backends/cpu/temporaries.py`).
    """
    builder, wide = Builder(), dict[Value, Value]()
    rounded = set[Value]()  # by the model itself, so that only a product may skip the cast
    users = graph.users()
    for node in builder.visit(graph):
        x = node.operands[0] if node.operands else None
        if x is None or x.known or not node.outputs:
            builder.keep(node)
        elif _casts(node, np.float32, jnp.bfloat16):
            wide[node.output] = x
            rounded.update([node.output] * _is_the_models(node))
            builder.keep(node)
        elif node.kind in RESHAPES and x in wide:
            wide[node.output] = _repeat(builder, node, wide)
            rounded.update([node.output] * (x in rounded))
            builder.keep(node)
        elif _casts(node, jnp.bfloat16, np.float32) and x in wide and not _is_the_models(node):
            is_rounded_again = all(_rounds(user, node.output) for user in users[node.output])
            if x not in rounded or is_rounded_again:
                builder.replace(node.output, wide[x])
            else:
                builder.keep(node)
        elif _can_widen(node, wide, rounded):
            wide[node.output] = _repeat(builder, node, wide)
            builder.replace(node.output, builder.convert(wide[node.output], jnp.bfloat16))
        else:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _casts(node: Node, source: object, target: object) -> bool:
    is_cast = (
        node.kind == "convert_element_type" and node.output.sharded == node.operands[0].sharded
    )
    return is_cast and node.operands[0].dtype == source and node.output.dtype == target


def _is_the_models(node: Node) -> bool:
    return isinstance(node.op_as(Equation).source, JaxprEqn)


def _rounds(user: Node | None, x: Value) -> bool:
    is_product = (
        user and isinstance(user.op, Layer) and user.op.precision in (FACTORS_ONLY, "bfloat16")
    )
    return bool(user and is_product and x not in user.inputs[2:])


def _can_widen(node: Node, wide: dict[Value, Value], rounded: set[Value]) -> bool:
    halves = [x for x in node.operands if x.dtype == jnp.bfloat16 and not x.known]
    return (
        isinstance(node.op, _TAKE_ANY_FLOATS)
        and [x.dtype for x in node.outputs] == [jnp.bfloat16]
        and node.operands[0] in halves
        and all(x in wide and x not in rounded for x in halves)
    )


def _repeat(builder: Builder, node: Node, wide: dict[Value, Value]) -> Value:
    """The node's result in float32, from its operands in float32."""
    inputs = tuple(
        wide.get(x) or builder.convert(x, np.float32) if x and x.dtype == jnp.bfloat16 else x
        for x in node.inputs
    )
    result = dataclasses.replace(node.output, dtype=np.dtype(np.float32))
    builder.keep(node.replace(inputs=inputs, outputs=(result,)))
    return result
