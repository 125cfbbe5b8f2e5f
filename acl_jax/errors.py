"""The exceptions that acl_jax raises."""


class ValidationError(ValueError):
    """An operator's arguments do not describe a computation. Raised while tracing."""


class BackendError(RuntimeError):
    """A back end that was asked for is missing, or cannot run the operator."""
