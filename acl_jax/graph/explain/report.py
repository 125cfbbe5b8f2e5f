"""What `explain` returns, and how it is printed."""

from __future__ import annotations

import dataclasses

from acl_jax.graph.explain.tables import Printable, Table

_NOT_ACCELERATED = (
    "This function is not accelerated: as it is, all of it runs in XLA.\n"
    "The above is what acl.accelerate(fn) would do."
)


@dataclasses.dataclass(frozen=True)
class LayerRow:
    name: str
    computes: str
    shape: tuple[int, ...]
    kernel: str
    scope: str
    note: str
    error: float | None = None  # of an int8 layer, as in `Calibration.errors`
    regions: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class XlaRow:
    primitive: str
    reason: str
    count: int
    elements: int  # in the largest operand or result of each, summed
    scope: str  # of the largest


@dataclasses.dataclass(frozen=True)
class RegionRow:
    """One call to a device. Transfers are those of each call."""

    number: int
    launches: int
    uploaded_bytes: int
    downloaded_bytes: int
    resident_bytes: int


@dataclasses.dataclass(frozen=True)
class SplitRow:
    after: int  # the number of a region
    primitive: str
    reason: str
    scope: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Printable):
    """Print it. Its tables are `layers` and `left`, and on `opencl`, `regions` and `splits`."""

    layers: tuple[LayerRow, ...]
    left: tuple[XlaRow, ...]
    packed_bytes: int
    repacked_bytes: int
    regions: tuple[RegionRow, ...] = ()
    splits: tuple[SplitRow, ...] = ()
    is_accelerated: bool = True  # False if the function, as it is, runs nothing of ours
    precision: str = "float32"  # what was permitted

    def _sections(self) -> list[Table | str]:
        layers = [
            (
                r.name,
                r.computes,
                "x".join(map(str, r.shape)),
                r.kernel,
                ", ".join(map(str, r.regions)),
                _percent(r.error),
                r.scope,
                r.note,
            )
            for r in self.layers
        ]
        left = [
            (r.primitive, str(r.count), f"{r.elements:,}", r.scope, r.reason) for r in self.left
        ]
        regions = [
            (
                str(r.number),
                str(r.launches),
                *map(_size, (r.uploaded_bytes, r.downloaded_bytes, r.resident_bytes)),
            )
            for r in self.regions
        ]
        splits = [(str(r.after), r.primitive, r.scope, r.reason) for r in self.splits]
        header = "Layer", "Computes", "Result", "Kernel", "Region", "Error", "Scope", "Note"
        sections: list[Table | str] = [
            Table(header, layers) if layers else "Nothing was replaced.",
            Table(("Region", "Launches", "Uploads", "Downloads", "Resident"), regions),
            Table(("After region", "Split by", "Scope", "Why"), splits),
            Table(("Left in XLA", "Count", "Elements", "Largest in", "Why"), left)
            if left
            else "Nothing was left in XLA.",
        ]
        if self.packed_bytes and not self.regions:  # their table says what is resident
            sections.append(f"{_size(self.packed_bytes)} of weights are folded and packed once.")
        if self.repacked_bytes:
            sections.append(
                f"{_size(self.repacked_bytes)} of weights are arguments, and are packed on every "
                "call.\nFor inference, close over them instead, which also lets every batch norm "
                "be folded:\n    acl.accelerate(lambda x: model.apply(variables, x))"
            )
        if self.precision != "float32":
            count = sum(f"({self.precision} " in row.kernel for row in self.layers)
            sections.append(
                f'precision="{self.precision}" is used by {count} of the layers. The others '
                f"compute in float32{'' if count else ', since nothing here is faster for them'}."
            )
        if not self.is_accelerated:
            sections.append(_NOT_ACCELERATED)
        return sections


def _percent(error: float | None) -> str:
    return "" if error is None else f"{error:.1%}"


def _size(count: int) -> str:
    if count < 100:
        return f"{count} B"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
