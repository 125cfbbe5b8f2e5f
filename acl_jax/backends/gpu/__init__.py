"""What `opencl` and `cuda` share: the planners of the kernels in `kernels/opencl`."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):  # each registers its operators
    importlib.import_module(_module.name)
