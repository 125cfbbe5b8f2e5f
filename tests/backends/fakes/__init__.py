"""Shared libraries that stand in for the drivers of GPUs that are not here."""

import subprocess
import sys
from pathlib import Path

import pytest


def build_fake(name, folder, *options):
    if sys.platform != "linux":
        pytest.skip("needs Linux's dynamic loader")
    source, library = Path(__file__).with_name(f"{name}.cc"), folder / f"{name}.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library, *options, "-ldl"], check=True)
    return library
