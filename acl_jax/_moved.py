"""Keeps pickles loading: they name the module in which a release defined a class or function."""

import importlib
import sys
import types

# Each released module that a pickle can name and that has moved, and where its contents are now.
_MOVED = {
    "backends.cpu.conv_weights": "backends.cpu.conv.weights",
    "backends.cpu.int8_weights": "backends.cpu.quantized.weights",
    "graph.report": "graph.explain.report",
    "ops.boxes": "ops.detection.boxes",
    "ops.gemmlowp": "ops.quantized.gemmlowp",
    "ops.layers": "ops.conv.layers",
    "ops.nms": "ops.detection.nms",
    "ops.pad": "ops.movement.pad",
    "ops.pool": "ops.sampling.pool",
    "ops.prepare": "ops.conv.prepare",
    "ops.proposals": "ops.detection.proposals",
    "ops.quantize": "ops.quantized.quantize",
    "ops.requantize": "ops.quantized.requantize",
    "ops.reshuffle": "ops.movement.reshuffle",
    "ops.resize": "ops.sampling.resize",
    "ops.response_norm": "ops.norm.response_norm",
    "ops.roi_align": "ops.detection.roi_align",
    "ops.roi_pool": "ops.detection.roi_pool",
    "ops.space_batch": "ops.movement.space_batch",
    "ops.weights": "ops.conv.weights",
    "tensor.window": "tensor.cutout",
}
_RENAMED = {"Window": "Cutout"}


def _stand_in(old: str, new: str) -> types.ModuleType:
    module, current = types.ModuleType(old), importlib.import_module(new)
    vars(module).update({name: x for name, x in vars(current).items() if not name.startswith("_")})
    vars(module).update({was: vars(current).get(now) for was, now in _RENAMED.items()})
    return module


for _old, _new in _MOVED.items():
    sys.modules[f"acl_jax.{_old}"] = _stand_in(f"acl_jax.{_old}", f"acl_jax.{_new}")
