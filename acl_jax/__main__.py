"""Lists the usable devices, with a remedy for each back end that has none."""

import argparse
import sys

import jax

import acl_jax
from acl_jax.backends.cpu import isa, matrix_units
from acl_jax.check import check_devices
from acl_jax.core.backend import backends


def list_devices() -> None:
    for name, backend in backends().items():
        try:
            for device in backend.devices():
                print(f"  {device.backend:<14}{device.name} ({device.kind})")
        except acl_jax.BackendError as error:
            print(f"  {name:<14}not available: {error}")
    print(f"  {'xla':<14}plain lax, on any JAX device (now {jax.default_backend()})")
    print("On the CPU:", *matrix_units.summary(isa.load(isa.resolve(""))), sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m acl_jax", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="try each device on known answers, and print what a bug report needs",
    )
    is_check = parser.parse_args().check
    print(f"acl_jax {acl_jax.__version__}, JAX {jax.__version__}")
    if not is_check:
        list_devices()
    elif not check_devices():
        sys.exit(1)


if __name__ == "__main__":
    main()
