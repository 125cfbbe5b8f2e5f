"""OpenCL as a JAX device: a PJRT plugin whose compiler is `accelerate`'s passes and regions."""
