"""`python -m acl_jax` lists the usable devices, with a remedy for each back end that has none."""

import jax

import acl_jax
from acl_jax.core.backend import backends


def main() -> None:
    print(f"acl_jax {acl_jax.__version__}, JAX {jax.__version__}")
    for name, backend in backends().items():
        try:
            for device in backend.devices():
                print(f"  {device.backend:<14}{device.name} ({device.kind})")
        except acl_jax.BackendError as error:
            print(f"  {name:<14}not available: {error}")
    print(f"  {'xla':<14}plain lax, on any JAX device (now {jax.default_backend()})")


if __name__ == "__main__":
    main()
