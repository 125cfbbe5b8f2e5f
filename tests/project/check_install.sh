#!/usr/bin/env bash
# Builds the source distribution and one wheel from it, and uses that wheel outside the checkout:
# with the oldest Python and JAX that we support, with the newest JAX, and with one that is too old.
# The one argument is the absolute path of a directory that holds uv and cmake.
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
  "$uv" pip install --quiet --python "$1" "${@:2}"
}

oldest_python=$(bash "$checkout/tests/project/find_python.sh" "$uv" 3.11)
newer_python=$(bash "$checkout/tests/project/find_python.sh" "$uv" 3.12)
oldest_jax=$(sed -n 's/.*"jaxlib==\([0-9.]*\)".*/\1/p' "$checkout/pyproject.toml")

quietly "$uv" build --python "$oldest_python" --sdist --out-dir dist "$checkout"
mkdir source
tar -xzf dist/*.tar.gz -C source --strip-components 1
# With the relative paths, the compiler's name and the CMake (which orders the flags) of `make build`,
# whichever of the two runs second finds every object in ccache.
CCACHE_BASEDIR=$work/source CXX=${CXX:-c++} CMAKE_EXECUTABLE=$tools/cmake \
  CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache || true) \
  quietly "$uv" build --python "$oldest_python" --wheel --out-dir dist -C build-dir=build source
rm -r source
wheel=$(echo dist/*.whl)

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
