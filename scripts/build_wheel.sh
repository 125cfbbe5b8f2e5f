#!/usr/bin/env bash
# Builds the source distribution, and from it a manylinux wheel, into dist/.
# The one argument is the absolute path of a directory that holds python, uv, cmake and auditwheel.
set -euo pipefail
tools=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

quietly() {
  "$@" > log 2>&1 || { cat log >&2 && exit 1; }
}

echo "Building the wheel, which takes a few minutes"
rm -rf "$checkout/dist"
quietly "$tools/uv" build --python "$tools/python" --sdist --out-dir "$checkout/dist" "$checkout"
mkdir source
tar -xzf "$checkout"/dist/*.tar.gz -C source --strip-components 1
# With the relative paths, the compiler's name and the CMake (which orders the flags) of `make build`,
# whichever of the two runs second finds every object in ccache.
CCACHE_BASEDIR=$work/source CXX=${CXX:-c++} CMAKE_EXECUTABLE=$tools/cmake \
  quietly "$tools/uv" build --python "$tools/python" --wheel --out-dir . -C build-dir=build source
PATH=$tools:$PATH quietly auditwheel repair --wheel-dir "$checkout/dist" ./*.whl
ls "$checkout"/dist/*
