"""Runs a case as a user might, on each back end, and compares the results with `xla`'s."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from tests.fuzz.cases import FAMILIES
from tests.fuzz.draw import Draw
from tests.support import assert_same, random

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}  # of the largest value
_FLOATS = "x", "w", "a", "b", "q", "k", "v", "bias", "residual", "out"  # what has derivatives
_KINKED = ("relu", "relu6", "hard_swish")  # a rounding error on either side changes the slope


class Trial:
    """The same seed and index always give the same trial."""

    def __init__(self, seed, index):
        self.draw = draw = Draw(seed, index)
        self.family = FAMILIES[index % len(FAMILIES)]
        self.case = case = self.family(draw)
        self.first, *others = case.tensors
        self.constants = {name: case.tensors[name] for name in others if draw.chance()}
        self.arguments = {k: v for k, v in case.tensors.items() if k not in self.constants}
        self.status = acl.validate(case.operator, **case.tensors, **case.options)
        self.views, self.transform = {}, None
        if not self.status:
            return
        x = case.tensors[self.first]
        if self.first == "x" and draw.chance(0.3):
            self._add_view("x", x.shape, x.dtype, getattr(x, "quantization", None))
        if "out" in inspect.signature(case.operator).parameters and draw.chance(0.3):
            result = self.status.output
            self._add_view("out", result.shape, result.dtype, result.quantization)
        is_smooth = not draw.is_hostile and case.options.get("activation") not in _KINKED
        has_slope = is_smooth and self.first in _FLOATS and jnp.issubdtype(x.dtype, jnp.floating)
        self.transform = draw.pick(
            None, None, None, _mapped, *[_pulled, _pulled, _pushed] * has_slope
        )

    def _add_view(self, name, shape, dtype, quantization):
        draw = self.draw
        margins = [draw.pick((0, 0), draw.pair(0, 1 if n < 4 else 3)) for n in shape]
        size = [n + sum(margin) for n, margin in zip(shape, margins, strict=True)]
        parent = draw.tensor(size, np.dtype(dtype).name)
        self.arguments[name] = acl.QTensor(parent, quantization) if quantization else parent
        self.views[name] = [before for before, _ in margins], shape

    def __str__(self):
        tensors = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", self.case.tensors)
        tensors = {name: getattr(x, "values", x) for name, x in tensors.items() if x is not None}
        notes = {"constants": [*self.constants], "views": self.views}
        notes |= {
            "under": self.transform and self.transform.__doc__,
            "hostile": self.draw.is_hostile,
        }
        fields = tensors | self.case.options | {k: v for k, v in notes.items() if v}
        return f"{self.case.operator.__name__} {fields}".replace("'", "")

    def _call(self, backend, arguments):
        views = {k: acl.sub_tensor(arguments[k], *place) for k, place in self.views.items()}
        tensors = self.constants | arguments | views
        return self.case.operator(**tensors, **self.case.options, backend=backend)

    def results(self, backend):
        """None if the back end has no kernel for it."""
        function = functools.partial(self._call, backend)
        function = functools.partial(self.transform, function) if self.transform else function
        # cuDNN multiplies by the zeros of a dilation, so on a GPU a NaN spreads further in XLA.
        home = jax.devices("cuda" if backend == "cuda" else "cpu")[0]
        try:
            results = jax.jit(function)(jax.device_put(self.arguments, home))
            return [np.asarray(x) for x in jax.tree.leaves(results)]
        except acl.BackendError as error:
            if "back end cannot run" not in str(error):
                raise
            return None

    def check(self, backends):
        """Yields each back end that ran, with what was wrong with its results, if anything."""
        try:
            wanted = self.results("xla")
        except acl.ValidationError:
            return
        for backend in backends:
            try:
                if (results := self.results(backend)) is None:
                    continue
                for got, want in zip(results, wanted, strict=True):
                    self._compare(got, want)
            except Exception as error:
                yield backend, f"{type(error).__name__}: {error}"
            else:
                yield backend, None

    def _compare(self, got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if not jnp.issubdtype(want.dtype, jnp.floating):
            if self.case.steps:
                np.testing.assert_allclose(np.int64(got), want, rtol=0, atol=self.case.steps)
            else:
                assert_same(got, want)
        elif self.case.is_exact and self.transform is not _pulled:
            assert_same(got, want)
        else:
            tolerance = _TOLERANCES.get(want.dtype.name, 1e-4)
            # Whether an infinity becomes NaN depends on the order of the arithmetic.
            got, want = (np.where(np.isfinite(x), x, np.nan) for x in map(np.float64, (got, want)))
            largest = np.nanmax(np.abs(want), initial=0.1)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)


def _mapped(function, arguments):
    """vmap"""
    name = "x" if "x" in arguments else min(k for k in arguments if arguments[k] is not None)
    both = jax.tree.map(lambda x: jnp.stack([x, jnp.flip(x)]), arguments[name])
    return jax.vmap(lambda x: function(arguments | {name: x}))(both)


def _in_floats(function, arguments):
    names = [n for n in _FLOATS if arguments.get(n) is not None]
    return lambda floats: function(arguments | floats), {name: arguments[name] for name in names}


def _noise(tree):
    return jax.tree.map(lambda x: random(x.shape, x.dtype), tree)


def _pulled(function, arguments):
    """vjp"""
    result, pull_back = jax.vjp(*_in_floats(function, arguments))
    return pull_back(_noise(result))


def _pushed(function, arguments):
    """jvp"""
    function, floats = _in_floats(function, arguments)
    return jax.jvp(function, (floats,), (_noise(floats),))
