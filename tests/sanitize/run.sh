#!/usr/bin/env bash
# Usage: run.sh BIN quick|full [pytest arguments]. BIN holds python, cmake and ninja.
# `quick` instruments only the best instruction set, and runs random calls in place of the suite.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PATH=$1:$PATH PYTHONPATH=$PWD JAX_PLATFORMS=cpu
slice=$2 build=$PWD/build/sanitize
shift 2

isas=$(python -c 'from acl_jax.backends.cpu import isa; print(*isa.allowed())')
kernels=2000 cases=300
if [ "$slice" = quick ]; then isas=${isas##* } kernels=200 cases=60; fi
libraries=(acl_lowering $(printf 'acl_cpu_%s ' $isas))

cmake -S tests/sanitize -B "$build" -G Ninja -DPython_EXECUTABLE="$(command -v python)" \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" > /dev/null
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" \
  --target scheduler_stress "${libraries[@]}"
rm -rf "$build/native"
cp -R acl_jax/_native "$build/native"
for library in "${libraries[@]}"; do cp "$build/product/$library.so" "$build/native"; done

# ThreadSanitizer cannot place its shadow memory under the newer kernels' address randomization.
fixed=$(setarch -R true 2> /dev/null && echo setarch -R || true)
TSAN_OPTIONS=halt_on_error=1 $fixed "$build/scheduler_stress" $kernels

# Python is not instrumented, so the runtime has to be loaded first; it never frees everything.
sanitized() {
  local runtime asan=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0
  runtime=$("${CXX:-c++}" -print-file-name=libasan.so):$("${CXX:-c++}" -print-file-name=libstdc++.so)
  LD_PRELOAD=$runtime ACL_JAX_NATIVE_DIR=$build/native \
    UBSAN_OPTIONS=${UBSAN_OPTIONS:-halt_on_error=1} ASAN_OPTIONS=$asan python "$@"
}

if ! (sanitized tests/sanitize/overrun.py 2>&1 || true) | grep heap-buffer-overflow > /dev/null; then
  echo "AddressSanitizer missed a deliberate overrun" >&2
  exit 1
fi
sanitized -m tests.fuzz --seed 1 --count $cases --backends $(printf 'cpu:%s ' $isas) | tail -n 5
# A report goes to the file descriptor, which pytest must not hold when the process stops.
sanitized -m pytest -q --capture=sys tests/device/test_runtime.py -k 'not Processes'
if [ "$slice" != quick ]; then
  sanitized -m pytest --capture=sys -k 'not opencl and not gles and not xla' "$@"
fi
