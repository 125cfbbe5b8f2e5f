"""Chooses the instructions that multiply bfloat16s and bytes; see `kernels/cpu/gemm/steps.h`."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.isa import Isa, cpu_has
from acl_jax.core.choice import FACTORS_ONLY
from acl_jax.tensor.arguments import environment_flag

VECTORS = "vector_dots"

# A product's time over that in float32. Measured on Zen 4 and Emerald Rapids; Arm's is a guess.
_TIMES = {VECTORS: 0.55, "amx": 0.1, "model_of_amx": 0.1, "arm_matrices": 0.7}
_NAMES = {VECTORS: "AVX-512 BF16", "amx": "AMX", "arm_matrices": "BFMMLA"}


class Arithmetic(NamedTuple):
    """How floats are multiplied: as so many bfloat16 parts each, or with none, as they are."""

    unit: str = VECTORS
    parts: int = 0

    @property
    def time(self) -> float:
        """Over that of float32."""
        return _TIMES[self.unit] * (2 * self.parts - 1) if self.parts else 1

    def steps(self, depth: int, isa: Isa) -> int:
        return round_up(ceil_div(depth, 2), granule(self.unit, isa))

    def __str__(self) -> str:
        precision = ("float32", "bfloat16", "bfloat16_3x")[self.parts]
        return precision + f" on {_NAMES.get(self.unit, self.unit)}" * bool(self.parts)


FLOAT32 = Arithmetic()


def has_tiles(unit: str) -> bool:
    return unit in ("amx", "model_of_amx")


def storing_steps(unit: str) -> int:
    """Getting sums out of the unit takes as long as so many more steps."""
    return 32 * has_tiles(unit)


def granule(unit: str, isa: Isa) -> int:
    """The unit takes steps, and reads rows, in multiples of this."""
    return isa.lanes if has_tiles(unit) else 1 if unit == VECTORS else 2


def tile_unit(isa: Isa) -> str | None:
    return "amx" if environment_flag("ACL_JAX_AMX", True) and isa.has("amx") else None


def fastest_arithmetic(isa: Isa, precision: str | None) -> Arithmetic:
    """Among those that `precision` permits."""
    parts = {"bfloat16": 1, FACTORS_ONLY: 1, "bfloat16_3x": 2}.get(precision or "")
    if parts is None:
        return FLOAT32
    own = "arm_matrices" if isa.name == "neon" else VECTORS
    unit = tile_unit(isa) or (own if isa.has("bf16") else None)
    return Arithmetic(unit, parts) if unit and Arithmetic(unit, parts).time < 1 else FLOAT32


def unit_for_bytes(isa: Isa) -> str:
    return tile_unit(isa) or ("arm_matrices" if isa.has("i8mm") else VECTORS)


def summary(isa: Isa) -> list[str]:
    """What each lower precision runs on, and why not on AMX if the processor has that."""
    lines = []
    for precision in "bfloat16", "bfloat16_3x":
        found = fastest_arithmetic(isa, precision)
        slower = "in float32, since this CPU has nothing faster for it"
        lines.append(f"{precision} runs {f'on {_NAMES[found.unit]}' if found.parts else slower}")
    vectors = "dot products" if isa.has("vnni") or isa.has("dotprod") else "plain multiplications"
    unit = {"amx": "AMX", "arm_matrices": "I8MM"}.get(unit_for_bytes(isa), f"vector {vectors}")
    lines.append(f"int8 runs on {unit}")
    if isa.has("amx_hardware") and not tile_unit(isa):
        lines.append(f"AMX is not used, since {_why_no_amx()}; the AVX-512 kernels run instead")
    return lines


def _why_no_amx() -> str:
    if not environment_flag("ACL_JAX_AMX", True):
        return "ACL_JAX_AMX is 0"
    if not cpu_has("recent_compiler"):
        return "acl_jax was built by a compiler older than GCC 11 or clang 12"
    return "the system refuses it, as Linux before 5.16 does"
