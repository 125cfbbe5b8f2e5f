"""A plan that is damaged, or is from another build, is refused before any kernel reads it."""

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.abi import native
from tests.conftest import GPU, with_gles
from tests.support import assert_same, random, run_python

X = random((5, 7))
family = with_gles(["cpu", GPU])


@pytest.fixture
def padding_with(family, monkeypatch):
    """Pads X with a custom call whose attributes were first passed to `change`."""
    ffi_call = jax.ffi.ffi_call

    def run(change):
        def changed_call(*args, **options):
            call = ffi_call(*args, **options)
            return lambda *arrays, **attributes: call(*arrays, **change(attributes))

        monkeypatch.setattr(jax.ffi, "ffi_call", changed_call)
        padded = jax.jit(lambda x: acl.pad(x, 2, "reflect", backend=family))
        jax.clear_caches()
        return np.asarray(padded(X))

    yield run
    jax.clear_caches()


def damaged(attributes, rng):
    name = rng.choice(["plan", *attributes])
    value = attributes[name]
    is_text, kind, place = isinstance(value, str), rng.integers(5), rng.integers(len(value) or 1)
    if kind == 0 or len(value) == 0:
        value = value + " " if is_text else np.append(value, [0, 1])
    elif kind == 1:
        value = value[:place]
    elif is_text:
        value = f"{value[:place]}~{value[place:]}"
    elif kind == 2:
        value = value.astype(np.int32)
    else:
        value = value.copy()
        value[place] ^= np.int64(-1) if kind == 3 else np.int64(1) << rng.integers(63)
    return attributes | {name: value}


def test_damaged_attributes_are_refused(padding_with):
    rng = np.random.default_rng(0)
    for change in lambda _: {}, *[lambda attributes: damaged(attributes, rng)] * 24:
        with pytest.raises(jax.errors.JaxRuntimeError, match="the plan is damaged"):
            padding_with(change)
    assert_same(padding_with(dict), np.pad(X, 2, "reflect"))


def test_a_plan_from_another_build_is_refused(padding_with, monkeypatch):
    monkeypatch.setattr(native, "fingerprint", lambda: 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another build of acl_jax compiled this"):
        padding_with(dict)


def test_another_builds_entry_in_the_persistent_cache_is_compiled_again(tmp_path):
    """A sharded program is planned while it is compiled, so its cache key has no plan in it."""
    script = """
        import sys, warnings, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        import acl_jax as acl
        from acl_jax.backends.abi import native
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("n",)), jax.P("n"))
        x = jax.device_put(np.ones((2, 4), "float32"), sharding)
        for build in 1, 1, 2:
            native.fingerprint = lambda: build
            native.handlers().acl_set_build(build)
            jax.clear_caches()
            with warnings.catch_warnings(record=True) as caught:
                y = jax.jit(lambda x: acl.pad(x, {1: 1}, "edge"))(x)
            print(np.asarray(y).sum(), any("another build" in str(w.message) for w in caught))
    """
    lines = run_python(script, tmp_path, JAX_PLATFORMS="cpu").splitlines()
    assert lines == ["12.0 False", "12.0 False", "12.0 True"]
