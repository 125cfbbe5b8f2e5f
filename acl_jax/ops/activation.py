"""ACL's activation functions, and the names that users give them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import one_of, real


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    """Clips `x`. NaN stays NaN, and the gradient is zero at the bounds, as `jax.nn.relu`'s is."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


_Function = Callable[[jax.Array, float, float], jax.Array]

# Each function of (x, a, b), with the a and b that it has by default.
_FUNCTIONS: dict[str, tuple[_Function, float, float]] = {
    "identity": (lambda x, a, b: x, 0, 0),
    "linear": (lambda x, a, b: a * x + b, 1, 0),
    "relu": (lambda x, a, b: jax.nn.relu(x), 0, 0),
    "bounded_relu": (lambda x, a, b: _clamp(x, 0.0, a), 6, 0),
    "lu_bounded_relu": (lambda x, a, b: _clamp(x, b, a), 6, 0),
    "leaky_relu": (lambda x, a, b: jax.nn.leaky_relu(x, a), 0.01, 0),
    "soft_relu": (lambda x, a, b: jax.nn.softplus(x), 0, 0),
    "elu": (lambda x, a, b: jax.nn.elu(x, a), 1, 0),
    "logistic": (lambda x, a, b: jax.nn.sigmoid(x), 0, 0),
    "tanh": (lambda x, a, b: a * jnp.tanh(b * x), 1, 1),
    "abs": (lambda x, a, b: jnp.abs(x), 0, 0),
    "square": (lambda x, a, b: x * x, 0, 0),
    "sqrt": (lambda x, a, b: jnp.sqrt(x), 0, 0),
    "hard_swish": (lambda x, a, b: jax.nn.hard_swish(x), 0, 0),
    "swish": (lambda x, a, b: x * jax.nn.sigmoid(a * x), 1, 0),
    "gelu": (lambda x, a, b: jax.nn.gelu(x, approximate=False), 0, 0),
    "gelu_tanh": (lambda x, a, b: jax.nn.gelu(x, approximate=True), 0, 0),
}
_ALIASES = {
    "relu6": "bounded_relu",
    "silu": "swish",
    "sigmoid": "logistic",
    "softplus": "soft_relu",
    "hard_silu": "hard_swish",
}


@dataclasses.dataclass(frozen=True, init=False)
class Activation:
    """One of ACL's sixteen activation functions, or `gelu_tanh`, with ACL's parameters.

        linear           a * x + b             leaky_relu  x, or a * x below zero
        bounded_relu     clip(x, 0, a)         elu         x, or a * expm1(x) below zero
        lu_bounded_relu  clip(x, b, a)         tanh        a * tanh(b * x)
        swish            x * logistic(a * x)

    identity, relu, soft_relu, logistic, abs, square, sqrt, hard_swish and gelu take none. A
    parameter that is left out has its usual value, such as 6 for a bound and 1 for a factor.
    """

    name: str
    a: float
    b: float

    def __init__(self, name: str, a: float | None = None, b: float | None = None) -> None:
        name = one_of("activation", name, (*_FUNCTIONS, *_ALIASES))
        name = _ALIASES.get(name, name)
        _, usual_a, usual_b = _FUNCTIONS[name]
        a = real("a", usual_a if a is None else a, finite=False)
        b = real("b", usual_b if b is None else b, finite=False)
        vars(self).update(name=name, a=a, b=b)
        if self.bounds is not None and self.bounds[0] > self.bounds[1]:
            raise ValidationError(
                f"{name} clips to {list(self.bounds)}, which is empty; a is the upper bound"
            )

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The range that the function clips to, if clipping is all that it does."""
        return {
            "identity": (-float("inf"), float("inf")),
            "relu": (0.0, float("inf")),
            "bounded_relu": (0.0, self.a),
            "lu_bounded_relu": (self.b, self.a),
        }.get(self.name)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name][0](x, self.a, self.b)


def parse_activation(activation: str | Activation | None) -> Activation | None:
    """An `Activation` from a name or an `Activation`. The identity becomes None."""
    if activation is None:
        return None
    parsed = activation if isinstance(activation, Activation) else Activation(activation)
    return None if parsed.name == "identity" else parsed


def familiar_name(activation: Activation) -> str:
    if activation == Activation("leaky_relu", 0):
        return "relu"
    aliases = (name for name in ("relu6", "silu", "sigmoid") if Activation(name) == activation)
    return next(aliases, activation.name)


def apply_activation(x: jax.Array, activation: Activation | None) -> jax.Array:
    return x if activation is None else activation(x)


def zero_where_clamped(change: jax.Array, result: jax.Array, clamp: Activation | None) -> jax.Array:
    """Multiplies a tangent or cotangent by the slope of `clamp`, read from the clamped `result`."""
    if clamp is None or clamp.bounds is None:
        return change
    return jnp.where((result > clamp.bounds[0]) & (result < clamp.bounds[1]), change, 0)
