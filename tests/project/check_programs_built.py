"""Fails unless the program cache holds a build of every OpenCL kernel file.

`make test-optimized` starts with an empty cache, and runs this after its tests.
"""

import re
import sys

from acl_jax.backends.gpu import binaries
from tests.support import ROOT


def main():
    paths = list((ROOT / "kernels" / "opencl").glob("*/*.cl"))
    included = re.findall(r'#include "(\w+)\.cl"', "".join(path.read_text() for path in paths))
    files = {path.stem for path in paths if path.parent.name != "prelude"} - set(included)
    cache = binaries.path_for("any").parent
    if missing := sorted(file for file in files if not any(cache.glob(f"{file}-*.bin"))):
        sys.exit(f"No test with the mark `optimized` built these on OpenCL: {', '.join(missing)}")
    print(f"All {len(files)} OpenCL kernel files were built")


if __name__ == "__main__":
    main()
