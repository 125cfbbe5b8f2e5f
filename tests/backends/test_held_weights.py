"""Large packed weights stay out of the compiled program, and live as long as it does."""

import functools
import gc
import pickle
import weakref

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import acl_jax as acl
from acl_jax.backends.abi import native
from tests.support import assert_close, compiled, random, run_python, run_with_cache

X = random((2, 300))


def _held():
    jax.clear_caches()
    gc.collect()
    return native.handlers().acl_held_count()


def test_weights_live_exactly_as_long_as_the_executable():
    w, before = random((300, 300), seed=11), _held()
    program = compiled(lambda x: acl.fully_connected(x, w, backend="cpu"), X)
    assert len(program.as_text()) < w.nbytes / 10
    executable = program.runtime_executable()  # all that jit's fast path keeps
    assert_close(program(X), X @ w)
    del program
    assert _held() == before + 1
    del executable
    assert _held() == before


def test_the_persistent_cache_serves_a_second_process_and_tells_weights_apart(tmp_path):
    script = """
        w = np.full((300, 300), sys.argv[1], "float32")
        y = jax.jit(lambda x: acl.fully_connected(x, w))(np.ones(300, "float32"))
        print(np.asarray(y)[0], count("hits"))
    """
    runs = [run_with_cache(script, tmp_path, value) for value in (1, 1, 2)]
    assert runs == [["300.0", "0"], ["300.0", "1"], ["600.0", "0"]]


def test_a_serialized_executable_needs_its_weights_embedded(tmp_path, monkeypatch):
    w = np.ones((300, 300), np.float32)
    for setting in "01":
        monkeypatch.setenv("ACL_JAX_EMBED_WEIGHTS", setting)
        program = compiled(lambda x: acl.fully_connected(x, w, backend="cpu"), X)
        (tmp_path / setting).write_bytes(pickle.dumps(serialize_executable.serialize(program)))
    script = """
        import pathlib, pickle, sys, jax, numpy as np, acl_jax
        from jax.experimental.serialize_executable import deserialize_and_load
        for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            try:
                program = deserialize_and_load(*pickle.loads(file.read_bytes()))
                print(program(np.ones((2, 300), "f4"))[0, 0])
            except jax.errors.JaxRuntimeError as error:
                print("ACL_JAX_EMBED_WEIGHTS=1" in str(error))
    """
    assert run_python(script, tmp_path, JAX_PLATFORMS="cpu").split() == ["True", "300.0"]


@pytest.mark.parametrize("wrap", [acl.accelerate, lambda f: f], ids=["accelerated", "direct"])
def test_closed_over_weights_die_with_their_function(wrap, family):
    def compile_and_call():
        w = random((300, 8))
        direct = functools.partial(acl.fully_connected, w=w)
        with acl.use_backend(family):
            jax.jit(wrap((lambda x: x @ w) if wrap is acl.accelerate else direct))(X)
        return weakref.ref(w)

    weights = compile_and_call()
    gc.collect()
    assert weights() is None
