"""One random graph, run through `accelerate` and judged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from tests.fuzz.graphs.draft import INPUTS, Draft
from tests.fuzz.graphs.families import FAMILIES, random_graph
from tests.fuzz.graphs.judge import bound_results

_FORMS = ("values", "values", "values", "gradient outside", "gradient inside")


class Trial:
    """Everything about it follows from the seed, the index, and the families that `only` names."""

    def __init__(self, seed, index, only=()):
        self.families = [each for each in FAMILIES if not only or each.__name__ in only]
        self.seed, rng = (seed, index), np.random.default_rng([seed, index])
        shape = rng.choice([1, 2, 4]), *rng.choice([1, 3, 4, 4, 9], 2), rng.choice([1, 3, 4, 4])
        # Compiling costs far more than running, so each graph gets several inputs.
        self.inputs = {
            str(kind): np.float32(INPUTS[kind](rng.standard_normal(shape)))
            for kind in rng.choice(list(INPUTS), 4, replace=False)
        }
        self.form, self.are_weights_given = rng.choice(_FORMS), rng.random() < 0.35
        self.draft, x = Draft(self.seed), jax.ShapeDtypeStruct(shape, np.float32)
        results = jax.eval_shape(lambda x: random_graph(self.draft, x, self.families), x)
        self.weights = self.draft.drawn if self.are_weights_given else []
        self.cotangents = [
            rng.standard_normal(y.shape).astype(y.dtype) for y in results if _is_float(y)
        ]
        self.description = (
            f"{self.form} of {' '.join(self.draft.steps)} on {self.draft.layout} "
            f"{'x'.join(map(str, shape))}, {self.draft.kind} weights "
            + ("as arguments" if self.are_weights_given else "closed over")
        )

    def model(self, x, weights):
        return random_graph(Draft(self.seed, weights or self.draft.drawn), x, self.families)

    def function(self, accelerate=lambda function: function):
        """The function of an image, the weights and the cotangents whose results are judged."""
        if self.form == "values":
            return accelerate(lambda x, weights, cotangents: self.model(x, weights))
        if self.form == "gradient inside":
            return accelerate(_with_gradients(self.model))
        return _with_gradients(accelerate(self.model))

    def find_fault(self, backend):
        """What `accelerate` got wrong, or None."""
        first = (next(iter(self.inputs.values())), self.weights, self.cotangents)
        try:
            jax.eval_shape(self.function(), *first)
        except (ValueError, NotImplementedError):  # JAX has no gradient for a maximum from zero
            self.form = "values"
        plain = jax.jit(self.function())
        fast = jax.jit(self.function(functools.partial(acl.accelerate, backend=backend)))
        types = [each.trace(*first).jaxpr.out_avals for each in (plain, fast)]
        if types[0] != types[1]:
            return "expected the types {}, got {}".format(*types)
        cases = [(x, self.weights, self.cotangents) for x in self.inputs.values()]
        for kind, args, bounds in zip(self.inputs, cases, bound_results(plain, cases), strict=True):
            for number, (got, allowed) in enumerate(zip(fast(*args), bounds, strict=True)):
                is_wrong = ~allowed.admit(got)
                if is_wrong.any():  # XLA drops some NaNs, as in `x * (x > 0)`, and so may we
                    want, got = (np.asarray(y).astype(float) for y in (plain(*args)[number], got))
                    is_wrong &= allowed.admit(want)
                if is_wrong.any():
                    at = tuple(np.argwhere(is_wrong)[0].tolist())
                    return (
                        f"on a {kind} input, result {number} is wrong in {is_wrong.sum()} of "
                        f"{is_wrong.size} places. At {at} it is {got[at]:.9g}, XLA's is "
                        f"{want[at]:.9g}, and float64 allows {allowed.low[at]:.9g} to "
                        f"{allowed.high[at]:.9g}"
                    )
        return None


def _is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def _with_gradients(model):
    def run(x, weights, cotangents):
        results, pull_back = jax.vjp(
            lambda *args: list(filter(_is_float, model(*args))), x, weights
        )
        return [*results, *jax.tree.leaves(pull_back(cotangents))]

    return run
