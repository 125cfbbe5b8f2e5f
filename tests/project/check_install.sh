#!/usr/bin/env bash
# Uses the wheel of `make wheel` outside the checkout: with the oldest Python and JAX that we support,
# with the newest JAX, and with one that is too old.
# The one argument is the absolute path of a directory that holds uv and auditwheel.
set -euo pipefail
tools=$1 uv=$1/uv
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export UV_PYTHON_DOWNLOADS=never JAX_PLATFORMS=cpu
export ACL_JAX_CACHE_DIR=$work/cache

fail() {
  echo "$*" >&2
  exit 1
}

quietly() {
  "$@" > "$work/log" 2>&1 || fail "$(cat "$work/log")"
}

# install ENVIRONMENT REQUIREMENT...
install() {
  "$uv" pip install --quiet --only-binary :all: --python "$1" "${@:2}"
}

oldest_python=$(bash "$checkout/tests/project/find_python.sh" "$uv" 3.11)
newer_python=$(bash "$checkout/tests/project/find_python.sh" "$uv" 3.12)
oldest_jax=$(sed -n 's/.*"jaxlib==\([0-9.]*\)".*/\1/p' "$checkout/pyproject.toml")

wheel=$(echo "$checkout"/dist/*manylinux*.whl)
"$tools/auditwheel" show "$wheel" | grep -o '"manylinux_[0-9a-z_]*"'

quietly "$uv" venv --python "$oldest_python" oldest
quietly "$uv" venv --python "$newer_python" newest
install oldest "$wheel" "jax==$oldest_jax" "jaxlib==$oldest_jax"
install newest --upgrade "$wheel" mypy
cp "$checkout/tests/project/smoke.py" .
for environment in oldest newest; do
  "$environment/bin/python" -m acl_jax
  "$environment/bin/python" smoke.py
  test -f "$environment"/lib/*/site-packages/jax_plugins/acl_jax_opencl.py
done
# With no compiler, no other program, and no OpenCL driver.
env -i PATH="$work/nothing" HOME="$work" OCL_ICD_VENDORS="$work" oldest/bin/python smoke.py

for language in opencl gles; do
  diff -r "$checkout/kernels/$language" newest/lib/*/site-packages/acl_jax/_native/"$language"
done

# --strict reports an `ignore` that hides nothing, so this fails if the types are missing.
newest/bin/python -m mypy --strict --cache-dir /dev/null -c '
import typing, jax, acl_jax as acl
typing.assert_type(acl.devices(), list[acl.Device])
typing.assert_type(acl.pool2d(jax.numpy.ones((2, 2, 2)), "max"), jax.Array)
acl.pad([1], 1, mode=3)  # type: ignore[call-overload]
'

install oldest jax==0.4.38 jaxlib==0.4.38
! oldest/bin/python -c 'import acl_jax' 2> log || fail "acl_jax was imported with JAX 0.4.38"
grep "needs jaxlib $oldest_jax or newer, but 0.4.38 is installed" log || fail "$(cat log)"
echo "$(basename "$wheel") passed"
