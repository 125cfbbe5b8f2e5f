"""`acl.tune`, and the file that holds its winners."""

import dataclasses
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import tuner, tuning_cache
from acl_jax.backends.gpu.tiling import Cut, Tile
from acl_jax.core.backend import backends
from acl_jax.core.call import Call, Operand
from tests.support import assert_close, random, run_python
from tests.support.convolution import lax_conv

X, W = random((1, 12, 12, 8)), random((3, 3, 8, 8), seed=1)
DIRECT = Cut(Tile(4, 8, 4, 8), 1)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_cache, "path", lambda: tmp_path / "tuning.json")
    return tuning_cache.path()


@pytest.fixture
def fast(gpu):
    return lambda x: acl.conv2d(x, W, backend=gpu)


@pytest.fixture
def only_group_64_is_quick(monkeypatch):
    monkeypatch.setattr(tuner.Bench, "seconds", lambda _, chosen: 2 - (chosen == {"group": "64"}))
    monkeypatch.setattr("acl_jax.backends.gpu.conv.forward.choose_cut", lambda *_: DIRECT)


def call_with(size):
    return Call("pad", (Operand.fresh((size,), "f4"),), (Operand.fresh((size,), "f4"),), {}, "0")


def test_tuning_shows_progress_stores_and_keeps_the_results(fast, file, capsys):
    found = acl.tune(
        lambda x: fast(x) + fast(2 * x), jax.ShapeDtypeStruct(X.shape, X.dtype), mode="rapid"
    )
    (conv,) = found.operators
    assert conv.candidates > 2 and conv.seconds <= conv.default_seconds
    assert "[1/1] conv2d float32[1,12,12,8]" in capsys.readouterr().err
    stored = json.loads(file.read_text())
    assert stored["version"] == 1
    assert [list(each.values()) for each in stored["devices"].values()] == [[conv.chosen]]
    assert_close(jax.jit(fast)(X), lax_conv(X, W))


def test_a_function_compiled_earlier_gets_the_winner(fast, only_group_64_is_quick):
    jitted = jax.jit(fast)
    before = jitted.lower(X).as_text()
    assert acl.tune(jitted, X, progress=False).operators[0].chosen == {"group": "64"}
    assert jitted.lower(X).as_text() != before
    assert_close(jitted(X), lax_conv(X, W))


def test_a_candidate_with_a_wrong_result_is_dropped(
    fast, only_group_64_is_quick, monkeypatch, caplog
):
    job = tuner.Bench.job

    def cut_short(bench, chosen):
        whole = job(bench, chosen)
        launches = [each.replace(items=1, group=1) if chosen else each for each in whole.launches]
        return dataclasses.replace(whole, launches=launches)

    monkeypatch.setattr(tuner.Bench, "job", cut_short)
    assert acl.tune(fast, X).operators[0].chosen == {}
    assert "another result" in caplog.text


def test_stored_text_only_picks_among_the_candidates(fast, gpu, file):
    with tuning_cache.noting() as calls:
        before = jax.jit(fast).lower(X).as_text()
    device = backends()[gpu].identity(calls[0][1].device)
    tuning_cache.store(device, calls[0][1], {"cut": "8x8; #error", "group": "0"})
    jax.clear_caches()
    assert jax.jit(fast).lower(X).as_text() == before


def test_concurrent_writers_lose_nothing(file):
    script = """
        import sys
        from acl_jax.backends.gpu import tuning_cache
        from acl_jax.core.call import Call, Operand
        for size in range(30):
            x = Operand.fresh((size,), "f4")
            tuning_cache.store(sys.argv[1], Call("pad", (x,), (x,), {}, "0"), {"group": str(size)})
    """
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(run_python, script, name, ACL_JAX_CACHE_DIR=str(file.parent))
            for name in "ab"
        ]
        size = 0
        while not all(other.done() for other in others):
            tuning_cache.store("c", call_with(size := size + 1), {"group": str(size)})
            time.sleep(0.02)
    for device, last in ("a", 29), ("b", 29), ("c", size):
        for n in range(1, last + 1):
            assert tuning_cache.stored(device, call_with(n)) == {"group": str(n)}


def test_a_truncated_file_is_passed_over_and_then_set_aside(file, caplog):
    tuning_cache.store("a", call_with(1), {"group": "64"})
    file.write_bytes(damaged := file.read_bytes()[:-20])
    with caplog.at_level(logging.WARNING):
        assert tuning_cache.stored("a", call_with(1)) == {}
    assert "is not being used" in caplog.text
    tuning_cache.store("a", call_with(2), {"group": "32"})
    assert tuning_cache.stored("a", call_with(2)) == {"group": "32"}
    assert file.with_suffix(".damaged").read_bytes() == damaged


def test_a_newer_file_is_never_overwritten(file):
    file.write_text(newer := '{"version": 2}')
    assert tuning_cache.stored("a", call_with(1)) == {}
    with pytest.raises(acl.BackendError, match="has format 2"):
        tuning_cache.store("a", call_with(1), {})
    assert file.read_text() == newer


def test_format_1_still_opens_with_the_same_names(gpu, file):
    with tuning_cache.noting() as calls:
        jax.jit(lambda x: acl.conv2d(x, W, stride=2, activation="relu", backend=gpu)).lower(X)
    name = "conv2d float32[1,12,12,8] float32[3,3,8,8] to float32[1,5,5,8] bf62adc5a5ae"
    file.write_text(json.dumps({"version": 1, "devices": {"a": {name: {"cut": "4x4"}}}}))
    assert tuning_cache.stored("a", calls[0][1]) == {"cut": "4x4"}


@pytest.mark.parametrize(
    ("fn", "mode", "message"),
    [
        (lambda x: acl.conv2d(x, W, backend="xla"), "normal", "nothing on a GPU back end"),
        (np.abs, "quick", "mode must be one of rapid, normal, exhaustive"),
        (None, "normal", "fn must be a function"),
    ],
)
def test_refusals(fn, mode, message):
    with pytest.raises(acl.ValidationError, match=message):
        acl.tune(fn, X, mode=mode)
