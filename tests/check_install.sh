#!/usr/bin/env bash
# Builds a wheel from the source distribution, installs it in a new environment, and uses it from
# outside the checkout. The one argument is a Python that has `build`.
set -euo pipefail
python=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m build --outdir "$work/dist" "$(dirname "$0")/.." > "$work/log" 2>&1 || { cat "$work/log"; exit 1; }
"$python" -m venv "$work/venv"
"$work/venv/bin/python" -m pip install --quiet --no-compile "$work"/dist/*.whl
cd "$work"
venv/bin/python -m acl_jax
venv/bin/python - <<'PYTHON'
import jax, numpy as np, acl_jax as acl

x = np.arange(6.0).reshape(2, 3)
for device in acl.devices():
    padded = jax.jit(lambda x: acl.pad(x, 1, "reflect", backend=device.backend))(x)
    assert np.array_equal(padded, np.pad(x, 1, "reflect")), device
print("The installed wheel works on", ", ".join(device.backend for device in acl.devices()))
PYTHON
