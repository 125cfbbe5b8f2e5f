#!/usr/bin/env bash
# Usage: find_python.sh UV VERSION. Prints the path of an installed Python of that version.
set -euo pipefail

# uv searches PATH and its own installations, but sees only the active one of pyenv's.
"$1" python find --system "$2" 2> /dev/null \
  || pyenv whence --path "python$2" 2> /dev/null | tail -n 1 | grep . \
  || { echo "This check needs Python $2. Put python$2 on PATH, or run: $1 python install $2" >&2; exit 1; }
