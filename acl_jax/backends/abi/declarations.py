"""Reads the structs, enums and constants of C++ or OpenCL C source, and fills structs by name.

A plan's struct is declared once, beside the kernel that reads it. Python names its fields and
gets their order, types and offsets from that declaration.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

# A struct's fields by name: a mapping, or a named tuple.
Fields = Mapping[str, Any] | tuple[Any, ...]

_SCALARS = {
    "Index": np.int64,
    "long": np.int64,
    "ulong": np.uint64,
    "int": np.int32,
    "unsigned": np.uint32,
    "uint": np.uint32,
    "double": np.float64,
    "float": np.float32,
    "Byte": np.uint8,
}
_COMMENT = re.compile(r"//.*")
_BRACE = re.compile(r"[{}]")
_STRUCT = re.compile(r"^(?:typedef struct(?: ALIGNED\((.+)\))?|struct (\w+)) \{", re.MULTILINE)
_ENUM = re.compile(r"^enum (?:class )?(\w*)[^{;]*\{([^}]*)\}", re.MULTILINE)
_CONSTANTS = re.compile(r"^const(?:expr)? (?:int|Index) (\w+ = [^;(]+);", re.MULTILINE)
_DEFINE = re.compile(r"^#define (\w+) (\d+) *$", re.MULTILINE)
_DECLARATOR = re.compile(r"(\w+)(?:\[(.+)\])?")


class PlanError(TypeError):
    """A planner and a kernel disagree about a struct. It is a fault in acl_jax."""


class _Field(NamedTuple):
    name: str
    type: str
    length: int | None  # of an array


class _Struct(NamedTuple):
    members: str
    alignment: str | None  # as `ALIGNED` asks for it


class Declarations:
    """What one source file declares, given as text with its includes expanded.

    Declarations start in the first column. Array lengths and constants are sums of products of
    numbers, constants and macros that are defined as numbers.
    """

    def __init__(self, source: str) -> None:
        text = _COMMENT.sub("", source)
        self._structs = dict(_structs(text))
        self._constants: dict[str, str] = dict(_DEFINE.findall(text))
        for assignments in _CONSTANTS.findall(text):
            self._constants.update(_assignment(each) for each in assignments.split(","))
        self._enums: dict[str, dict[str, str]] = {}
        for name, members in _ENUM.findall(text):
            self._add_enum(name, members)
        self._layouts: dict[str, tuple[list[_Field], np.dtype]] = {}

    def constant(self, expression: str) -> int:
        """The value of a constant, a macro or an enumerator, spelled as in the source."""
        total = 0
        for term in expression.split("+"):
            product = 1
            for factor in map(str.strip, term.split("*")):
                if not factor.isdigit() and factor not in self._constants:
                    raise PlanError(f"the kernel declares no constant {factor}")
                product *= (
                    int(factor) if factor.isdigit() else self.constant(self._constants[factor])
                )
            total += product
        return total

    def enumerator(self, word: str, enum: str = "") -> int:
        """`"hard_swish"` is `kHardSwish` or `HARD_SWISH`. With no `enum`, any unnamed one's."""
        members = self._enums.get(enum, {})
        if (member := members.get(_plain_word(word))) is None:
            raise PlanError(f"{word!r} is not one of {', '.join(members.values())}")
        return self.constant(member)

    def size(self, struct: str) -> int:
        """In bytes."""
        return self._layout(struct)[1].itemsize

    def decode(self, struct: str, data: bytes, count: int) -> np.ndarray:
        """The first `count` structs in `data`, as a record array."""
        return np.frombuffer(data, self._layout(struct)[1], count)

    def encode(self, struct: str, fields: Fields) -> np.ndarray:
        """The struct as int64 words. A missing, extra or ill-typed field is a `PlanError`."""
        data = self.table(struct, [fields])
        return np.append(data, np.zeros(-len(data) % 8, np.uint8)).view(np.int64)

    def table(self, struct: str, rows: Iterable[Fields]) -> np.ndarray:
        """An array of the struct, as bytes."""
        values = [self._convert(struct, row, struct) for row in rows]
        array = np.zeros(len(values), self._layout(struct)[1])  # the padding is part of a digest
        for index, value in enumerate(values):
            array[index] = value
        return array.view(np.uint8)

    def table_of_columns(self, struct: str, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        """Like `table`, from an array for each field. It is much quicker for many rows."""
        fields, dtype = self._layout(struct)
        _require_names(fields, columns, struct)
        array = np.zeros(np.broadcast_shapes(*map(np.shape, columns.values())), dtype)
        for name, kind, _ in fields:
            if not np.can_cast(columns[name].dtype, dtype[name], "same_kind"):
                raise PlanError(f"{struct}.{name} is declared {kind}, not {columns[name].dtype}")
            array[name] = columns[name]
        return array.reshape(-1).view(np.uint8)

    def _add_enum(self, name: str, members: str) -> None:
        value = "0"
        for member in filter(None, map(str.strip, members.split(","))):
            member, value = _assignment(member) if "=" in member else (member, value)
            self._constants[member], value = value, f"{member} + 1"
            self._enums.setdefault(name, {})[_plain_word(member.removeprefix("k"))] = member

    def _layout(self, struct: str) -> tuple[list[_Field], np.dtype]:
        if struct not in self._layouts:
            if struct not in self._structs:
                raise PlanError(f"the kernel declares no struct {struct}")
            fields = list(self._fields(self._structs[struct].members))
            described = [
                (name, self._dtype(kind), () if length is None else (length,))
                for name, kind, length in fields
            ]
            dtype = np.dtype(described, align=True)
            # NumPy knows nothing of `ALIGNED`, so that must not need any padding.
            places = [(kind, dtype.fields[name][1]) for name, kind, _ in fields]  # type: ignore[index]
            for kind, place in (*places, (struct, dtype.itemsize)):
                if place % self._alignment(kind):
                    raise PlanError(f"{struct} needs explicit padding to align {kind}")
            self._layouts[struct] = fields, dtype
        return self._layouts[struct]

    def _alignment(self, kind: str) -> int:
        """The most that `ALIGNED` asks of this type or of one in it."""
        if kind not in self._structs:
            return 1
        members, own = self._structs[kind]
        inner = (self._alignment(field.type) for field in self._fields(members))
        return max([self.constant(own or "1"), *inner])

    def _fields(self, body: str) -> Iterable[_Field]:
        for statement in body.split(";"):
            if statement.strip() and "(" not in statement:
                kind, declarators = statement.split(None, 1)
                for name, length in (_DECLARATOR.findall(d)[0] for d in declarators.split(",")):
                    yield _Field(name, kind, self.constant(length) if length else None)

    def _dtype(self, kind: str) -> np.dtype:
        if kind in self._enums:  # a plan's enums are declared `: Index`
            return np.dtype(np.int64)
        return np.dtype(_SCALARS[kind]) if kind in _SCALARS else self._layout(kind)[1]

    def _convert(self, kind: str, value: Any, path: str) -> Any:
        """`value` as NumPy assigns it to the type. `path` names it in errors."""
        if kind in self._enums or (kind in _SCALARS and isinstance(value, str)):
            if not isinstance(value, str):
                raise PlanError(f"{path} takes the name of a {kind}, not {value!r}")
            return self.enumerator(value, kind if kind in self._enums else "")
        if kind in _SCALARS:
            try:
                if kind in ("float", "double"):
                    return float(value)
                return int(value) if isinstance(value, np.bool_) else operator.index(value)
            except TypeError:
                raise PlanError(f"{path} is declared {kind}, but got {value!r}") from None

        given = value._asdict() if hasattr(value, "_asdict") else value
        if not isinstance(given, Mapping):
            raise PlanError(f"{path} takes the fields of a {kind} by name, not {value!r}")
        fields = self._layout(kind)[0]
        _require_names(fields, given, path)
        return tuple(self._convert_field(f, given[f.name], f"{path}.{f.name}") for f in fields)

    def _convert_field(self, field: _Field, value: Any, path: str) -> Any:
        if field.length is None:
            return self._convert(field.type, value, path)
        if len(value) != field.length:
            raise PlanError(f"{path} has {field.length} elements, but got {len(value)}")
        if field.type == "Byte":
            return np.frombuffer(value, np.uint8)
        return [self._convert(field.type, each, path) for each in value]


def _require_names(fields: Iterable[_Field], given: Mapping[str, object], path: str) -> None:
    names = {field.name for field in fields}
    if missing := sorted(names - given.keys()):
        raise PlanError(f"{path} lacks the fields {', '.join(missing)}")
    if extra := sorted(given.keys() - names):
        raise PlanError(f"{path} has no fields {', '.join(extra)}")


def _plain_word(name: str) -> str:
    return name.replace("_", "").lower()


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name.strip(), value.strip()


def _structs(text: str) -> Iterable[tuple[str, _Struct]]:
    """Each struct's name and members, with a semicolon in place of each method's body."""
    for opening in _STRUCT.finditer(text):
        depth, start, pieces = 1, opening.end(), []
        for brace in _BRACE.finditer(text, start):
            if depth == 1:
                pieces.append(text[start : brace.start()])
            depth, start = depth + (1 if brace[0] == "{" else -1), brace.end()
            if depth == 0:
                break
        name = opening[2] or text[start : text.index(";", start)].strip()
        yield name, _Struct(";".join(pieces), opening[1])
