"""Runs scripts in a new Python process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(script, *args, check=True, **environment):
    """Runs a script in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout


def run_with_cache(script, folder, *args):
    """The words that a script prints, with JAX's persistent cache in `folder`.

    It may call `count("hits")` or `count("misses")`.
    """
    preamble = """
        import sys, jax, numpy as np, acl_jax as acl
        jax.config.update("jax_compilation_cache_dir", sys.argv.pop(1))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        count = lambda kind: sum(name.endswith(f"cache_{kind}") for name in events)
    """
    whole = textwrap.dedent(preamble) + textwrap.dedent(script)
    return run_python(whole, folder, *args, JAX_PLATFORMS="cpu").split()


def check_forking(backend, unopened):
    """A fork works while the expression `unopened` holds, and is a clear error after a call."""
    script = f"""
        import os, sys, numpy as np, acl_jax as acl
        from pathlib import Path
        assert {unopened}
        def compute():
            try:
                print(acl.pad(np.ones(1), 1, backend=sys.argv[1]), flush=True)
            except acl.BackendError as error:
                print(error, flush=True)
        def in_child():
            if os.fork() == 0:
                compute()
                os._exit(0)
            os.wait()
        in_child()
        compute()
        in_child()
    """
    first, second, third = run_python(script, backend, JAX_PLATFORMS="cpu").splitlines()
    assert first == second == "[0. 1. 0.]"
    assert "before this process was forked" in third
