"""Describes the OpenGL ES devices. As a script, it does so in a process of its own.

Mesa loads LLVM into the global symbol table, after which importing Triton (as torchvision does)
crashes. Listing devices must not do that to a program that never uses them. The script needs only
the standard library, so that it starts quickly.
"""

from __future__ import annotations

import ctypes
import json
import sys


class Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("is_software", ctypes.c_int64),
        ("largest_buffer", ctypes.c_int64),  # in bytes
        ("most_groups", ctypes.c_int64),  # in one dispatch
    )


def describe(library: ctypes.CDLL) -> tuple[list[Description], str]:
    """GPUs first, and what went wrong, if anything. The first call opens the driver."""
    library.acl_gles_describe.restype = ctypes.c_char_p
    library.acl_gles_describe.argtypes = ctypes.c_int, ctypes.POINTER(Description)
    found: list[Description] = []
    while True:
        device = Description()
        failure = library.acl_gles_describe(len(found), device)
        if failure or device.name is None:
            return found, (failure or b"").decode(errors="replace")
        found.append(device)


if __name__ == "__main__":
    devices, failure = describe(ctypes.CDLL(sys.argv[1]))
    listed = [(device.name.decode(), device.is_software) for device in devices]
    print("\n" + json.dumps([listed, failure]))
