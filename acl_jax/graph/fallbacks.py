"""Warns of the convolutions that stay in XLA although the user named a back end."""

from __future__ import annotations

from jax.extend.core import jaxprs_in_params

from acl_jax.core.choice import Choice
from acl_jax.graph.nodes import Equation, Graph
from acl_jax.graph.passes.declining import AS_FAST
from acl_jax.ir.jaxprs import all_equations

_CONVOLUTION = "conv_general_dilated"


def warn_of_convolutions_left(graph: Graph, choice: Choice) -> None:
    """One that XLA runs as fast was left by choice, and gets no warning."""
    for node in graph.walk() if choice.is_named else ():
        if node.kind == _CONVOLUTION:
            if node.note and node.note != AS_FAST:
                choice.warn_of_fallback("a convolution", "xla", node.note)
        elif isinstance(node.op, Equation) and any(
            eqn.primitive.name == _CONVOLUTION
            for body in jaxprs_in_params(dict(node.params))
            for eqn in all_equations(body)
        ):
            reason = f"it is inside {node.kind}; accelerate the function that is given to that"
            choice.warn_of_fallback("a convolution", "xla", reason)
