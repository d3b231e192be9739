"""The exceptions that the plugins raise."""


class InvalidNodeError(ValueError):
    """A node's attributes, shapes or data violate its operator's definition."""


class NoPlanError(InvalidNodeError):
    """No generated kernel computes a transform within a device's limits."""


class VerificationError(ValueError):
    """A pipeline is not well formed."""


class CudaError(RuntimeError):
    """The CUDA driver, NVRTC or cuFFT failed."""


class ProgramError(ValueError):
    """A compiled program is damaged, or does not support the GPU or the shapes."""


PLUGIN_ERRORS = (InvalidNodeError, CudaError, ProgramError)
"""The exceptions that a node or a machine can cause. Any other one is an internal error."""
