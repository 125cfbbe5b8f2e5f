"""The parts of a device's program that run on the host: callbacks, and steps with no kernel."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from acl_jax.core.call import Shaped
from acl_jax.errors import BackendError
from acl_jax.regions.reading import equation_of
from acl_jax.regions.steps import Step, Variable

CALLBACK = "acl_callback"
_callback = Primitive(CALLBACK)
_callback.multiple_results = True
_callback.def_abstract_eval(lambda *avals, function, results: [*results, avals[-1]])


def call_back(function: Callable[..., Any], results: Sequence[Shaped], *arrays: Any) -> list[Any]:
    """Traces a call of `function`. The last array is not passed to it, and is the last result."""
    avals = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in results)
    return list(_callback.bind(*arrays, function=_Unique(function), results=avals))


@dataclasses.dataclass(frozen=True, eq=False)
class _Unique:
    call: Callable[..., Any]


@contextlib.contextmanager
def plain_jax() -> Iterator[None]:
    """JAX on the CPU with every dtype, and with none of the checks that a user may have set."""
    with (
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@dataclasses.dataclass(frozen=True, eq=False)
class HostWork:
    """Steps that the runtime has Python run, on copies of their arrays."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    function: Callable[..., Sequence[Any]]

    @classmethod
    def of_callback(cls, step: Step) -> HostWork:
        function = equation_of(step).params["function"].call
        return cls(step.inputs, step.outputs, lambda *arrays: [*function(*arrays[:-1]), arrays[-1]])

    @classmethod
    def of_steps(
        cls, steps: Sequence[Step], inputs: Sequence[Variable], outputs: Sequence[Variable]
    ) -> HostWork:
        def run(*arrays: jax.Array) -> list[jax.Array]:
            values = dict(zip(inputs, arrays, strict=True))
            for step in steps:
                assert step.emit is not None
                operands = [
                    values[x] if x in values else np.asarray(x.value, x.dtype) for x in step.inputs
                ]
                values.update(zip(step.outputs, step.emit(*operands), strict=True))
            return [values[x] for x in outputs]

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        compiled = jax.jit(run).lower(*types).compile()

        def call(*arrays: np.ndarray) -> list[np.ndarray]:
            with plain_jax():
                return list(map(np.asarray, compiled(*arrays)))

        return cls(inputs, outputs, call)

    def run(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the inputs, and then those of the outputs."""
        arrays = [_array_at(addresses[i], x) for i, x in enumerate((*self.inputs, *self.outputs))]
        inputs, outputs = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        for target, given in zip(outputs, self.function(*map(np.copy, inputs)), strict=True):
            result = np.asarray(given)
            dtypes = result.dtype, jax.dtypes.canonicalize_dtype(result.dtype)
            if result.shape != target.shape or target.dtype not in dtypes:
                raise BackendError(
                    f"a callback returned {result.dtype}{list(result.shape)} "
                    f"in place of {target.dtype}{list(target.shape)}"
                )
            target[...] = result


def _array_at(address: int, x: Variable) -> np.ndarray:
    memory = memoryview((ctypes.c_char * x.nbytes).from_address(address))
    return np.frombuffer(memory, x.dtype).reshape(x.shape)
