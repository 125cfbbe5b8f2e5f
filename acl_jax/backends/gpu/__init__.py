"""What `opencl` and `cuda` share: the planners of the kernels in `kernels/opencl`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # each registers its operators
    importlib.import_module(f"{__name__}.{_module.name}")
