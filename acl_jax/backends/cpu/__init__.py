"""The `cpu` back end: plans for the SIMD kernels in `kernels/cpu`. One module per family."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # each registers its planners
    importlib.import_module(f"{__name__}.{_module.name}")
