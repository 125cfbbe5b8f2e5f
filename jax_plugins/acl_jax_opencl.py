"""Makes `JAX_PLATFORMS=opencl` work. JAX imports this in every process, so it does nothing else."""

import jax


def initialize() -> None:
    platforms = (jax.config.jax_platforms or "").split(",")
    if "opencl" in platforms:
        from acl_jax.device.plugin import register

        register()
        if "cpu" not in platforms:  # which runs the steps that have no kernel
            jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))
