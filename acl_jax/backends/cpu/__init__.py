"""The `cpu` back end: plans for the SIMD kernels in `kernels/cpu`. One package per family."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):  # each registers its planners
    importlib.import_module(_module.name)
