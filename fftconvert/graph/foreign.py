"""Identifies the nonstandard operators that exporters write for transforms and complex numbers."""

import re

import onnx

from .protos import STANDARD_DOMAINS, get_attributes

COMPLEX_DTYPES = onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128
_REAL_RESULT_NAME = re.compile(
    r"(fft_)?(irfft|hfft).*|(view_as_)?real|imag|(complex)?abs|angle|shape|size|cast"
)
_COMPLEX_RESULT_NAME = re.compile(r"(fft_)?i?[rh]?fft([23n]d?)?|(view_as_)?complex")
_ATEN_NAME = re.compile(
    r"fft_(i?r?fft[2n]?|i?hfft|i?fftshift)|view_as_(real|complex)|complex|real|imag|_?conj|resolve_conj"
    r"|abs|mul|add|sub"
)
_TENSORFLOW_INPUT_COUNTS = {
    **{f"{kind}{rank}": 2 for kind in ("RFFT", "IRFFT") for rank in ("", "2D", "3D")},
    **{f"{kind}{rank}": 1 for kind in ("FFT", "IFFT") for rank in ("", "2D", "3D")},
    "Angle": 1,
    "ComplexAbs": 1,
    "Complex": 2,
    "Real": 1,
    "Imag": 1,
    "Conj": 1,
}
_TENSORFLOW_ATTRIBUTES = {"T", "Tout", "Treal", "Tcomplex"}
_TRANSFORM_NAME = re.compile(r"fft|[^a-z]i?r?dft|^i?r?dft|stft|fourier", re.IGNORECASE)


def _get_aten_operator(node: onnx.NodeProto) -> str:
    """Return the `operator` attribute, which names the operator of an ATen node."""
    name = get_attributes(node).get("operator")
    return name.decode(errors="replace").removeprefix("aten::") if isinstance(name, bytes) else ""


def get_foreign_name(node: onnx.NodeProto) -> str:
    """Return a name such as "aten::fft_rfft", or "" if the operator is standard or unknown."""
    name = node.op_type
    if len(node.output) != 1 or not node.input or not node.input[0]:
        return ""
    if node.domain in ("org.pytorch.aten", "aten") or name == "ATen":
        name = _get_aten_operator(node) if name == "ATen" else name.removeprefix("aten::")
        return f"aten::{name}" if _ATEN_NAME.fullmatch(name) else ""
    if node.domain == "com.microsoft.experimental" and name in ("DFT", "IDFT", "STFT"):
        return f"experimental::{name}"
    if (node.domain, name) == ("ai.onnx.contrib", "StftNorm"):
        return "contrib::StftNorm"
    # A user's plugin may have the same name, so TensorFlow's signature must match too.
    is_tensorflow = (
        node.domain in (*STANDARD_DOMAINS, "ai.onnx.converters.tensorflow")
        and _TENSORFLOW_INPUT_COUNTS.get(name) == len(node.input)
        and all(attribute.name in _TENSORFLOW_ATTRIBUTES for attribute in node.attribute)
    )
    return f"tf::{name}" if is_tensorflow else ""


def find_complex_values(graph: onnx.GraphProto) -> set[str]:
    """Return the complex results of foreign operators in `graph`, and those computed from them."""
    names: set[str] = set()
    for node in graph.node:
        family, _, name = (get_foreign_name(node) or f"::{node.op_type}").lower().partition("::")
        if name == "cast" and get_attributes(node).get("to") in COMPLEX_DTYPES:
            name = "identity"
        is_source = family in ("aten", "tf") and _COMPLEX_RESULT_NAME.fullmatch(name)
        if (is_source or not names.isdisjoint(node.input)) and not _REAL_RESULT_NAME.fullmatch(
            name
        ):
            names.update(filter(None, node.output))
    return names


def has_transform_name(node: onnx.NodeProto) -> bool:
    """Whether the operator name suggests a transform. A node for a TensorRT plugin never does."""
    names = {attribute.name for attribute in node.attribute}
    if node.domain == "trt.plugins" or names & {"plugin_version", "plugin_namespace"}:
        return False
    name = _get_aten_operator(node) if "operator" in names else node.op_type
    return bool(_TRANSFORM_NAME.search(name))
