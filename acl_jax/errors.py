"""The exceptions that acl_jax raises, and its warning."""


class ValidationError(ValueError):
    """An operator's arguments do not describe a computation. Raised while tracing."""


class BackendError(RuntimeError):
    """A back end that was asked for is missing, or cannot run the operator."""


class FallbackWarning(UserWarning):
    """A back end that was named left work to another, or needs a transfer for each operator."""
