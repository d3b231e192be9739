"""The exceptions that users see. Each has a one-sentence message and an exit code."""

from .results import Check, Inspection


class FFTConvertError(Exception):
    """The base class of all exceptions of fftconvert."""

    exit_code = 3
    inspection: Inspection | None = None
    """The inspection of the model, if it was complete when the error occurred."""
    check: Check | None = None
    """The check that did not pass, if that is the cause."""


class ResultsDiffer(FFTConvertError):
    """A converted model or an engine does not compute what the original does."""

    exit_code = 1


class CheckInconclusive(ResultsDiffer):
    """The check found no difference, but none of its inputs could have revealed one."""


class UsageError(FFTConvertError):
    """A flag, a shape or a file is invalid."""

    exit_code = 2


class ConversionError(FFTConvertError):
    """The model cannot be converted, built or run."""


class MissingRequirement(FFTConvertError):
    """A GPU or TensorRT is required but not available."""

    exit_code = 4
