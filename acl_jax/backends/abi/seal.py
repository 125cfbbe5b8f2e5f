"""Ends a plan with the words that `lowering/common/seal.h` checks as an executable is loaded."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.abi import native


def sealed(plan: np.ndarray, held: np.ndarray | None = None, **text: str) -> dict[str, Any]:
    """A custom call's attributes. `text` is its `kernels` or `shader`, if it has one."""
    words = np.append(plan, np.int64(native.fingerprint()))
    others: dict[str, Any] = text if held is None else {"held": held, **text}
    parts = (x.encode() if isinstance(x, str) else x.tobytes() for x in (words, *others.values()))
    data = b"".join(parts)
    return {"plan": np.append(words, native.handlers().acl_checksum(data, len(data))), **others}
