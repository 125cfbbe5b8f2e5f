"""The tuner's winners, in `tuning.json` under the cache directory.

    {"version": 1, "devices": {device and driver: {operator and shapes: {choice: winner}}}}

A file that cannot be read is passed over with a warning, since the defaults are always right.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from acl_jax.core.backend import Backend
from acl_jax.core.call import Call, Operand
from acl_jax.errors import BackendError
from acl_jax.storage import cache_directory, lock_for, write_atomically

VERSION = 1
Winners = dict[str, dict[str, dict[str, str]]]
_log = logging.getLogger("acl_jax")
_noted: contextvars.ContextVar[list[tuple[Backend, Call]] | None] = contextvars.ContextVar(
    "noted", default=None
)


class _NewerFormat(ValueError):
    pass


def path() -> Path:
    return cache_directory() / "tuning.json"


def signature(call: Call) -> str:
    """A name for the call that is the same in every process."""

    def describe(operand: Operand | None) -> str:
        return "-" if operand is None else f"{operand.dtype}{list(operand.shape)}".replace(" ", "")

    operands = [x for x in (*call.operands, *call.results) if x is not None]
    details = sorted(call.options.items()), [(x.strides, x.offset) for x in operands]
    shapes = " ".join(map(describe, call.operands)).rstrip(" -")
    digest = hashlib.sha256(repr(details).encode()).hexdigest()[:12]
    return f"{call.name} {shapes} to {describe(call.result)} {digest}"


def stored(device: str, call: Call) -> Mapping[str, str]:
    try:
        status = path().stat()
    except OSError:
        return {}
    winners = _read(path(), status.st_ino, status.st_mtime_ns, status.st_size).get(device)
    return winners.get(signature(call), {}) if winners else {}


@functools.lru_cache(maxsize=1)
def _read(file: Path, *version_on_disk: int) -> Winners:
    try:
        return parse(file.read_bytes())
    except (OSError, ValueError) as error:
        remedy = (
            "upgrade acl_jax" if isinstance(error, _NewerFormat) else "acl.tune writes it again"
        )
        _log.warning("%s is not being used (%s); %s", file, error, remedy)
        return {}


def parse(data: bytes) -> Winners:
    try:
        contents = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    version = contents.get("version") if isinstance(contents, dict) else None
    if type(version) is int and version > VERSION:
        raise _NewerFormat(f"it has format {version}, and this acl_jax reads up to {VERSION}")
    if version != VERSION or not _is_nested_text(contents.get("devices"), 3):
        raise ValueError("it is not a tuning file")
    return dict(contents["devices"])


def _is_nested_text(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_is_nested_text(v, depth - 1) for v in value.values())


def store(device: str, call: Call, chosen: Mapping[str, str]) -> None:
    """Adds to what the file holds now, which another process may just have changed."""
    file = path()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with lock_for(file):
            winners = _current(file)
            winners.setdefault(device, {})[signature(call)] = dict(chosen)
            text = json.dumps({"version": VERSION, "devices": winners}, indent=1, sort_keys=True)
            write_atomically(file, text.encode())
    except (OSError, _NewerFormat) as error:
        raise BackendError(
            f"cannot keep the tuner's results in {file}: {error}. Set ACL_JAX_CACHE_DIR"
        ) from None


def _current(file: Path) -> Winners:
    try:
        return parse(file.read_bytes())
    except _NewerFormat:
        raise
    except FileNotFoundError:
        return {}
    except ValueError:
        file.replace(file.with_suffix(".damaged"))
        return {}


@contextlib.contextmanager
def noting() -> Iterator[list[tuple[Backend, Call]]]:
    """Collects the back end and the call of each operator that is planned in this block."""
    calls: list[tuple[Backend, Call]] = []
    token = _noted.set(calls)
    try:
        yield calls
    finally:
        _noted.reset(token)


def note(backend: Backend, call: Call) -> None:
    if (calls := _noted.get()) is not None:
        calls.append((backend, call))
