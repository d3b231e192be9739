"""NumPy implementations of the nodes that onnxruntime lacks or computes wrongly.

Between nodes, a complex tensor is stored as real pairs, so other modules see only real arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from ...graph.foreign import find_complex_values, get_foreign_name
from ...graph.ir import Array, evaluate_node
from ...graph.protos import get_attributes, get_display_name
from .segment import RunError


def _compute_torch_fft(
    name: str, signal: Array, sizes: Any = None, axes: Any = None, norm: Any = None
) -> Any:
    """numpy.fft has the functions of torch.fft, with the same parameters."""
    function = getattr(np.fft, name)
    norm = None if norm is None else str(norm.item())
    if name[-1] not in "2n":
        size = None if sizes is None else sizes.item()
        return function(signal, size, -1 if axes is None else axes.item(), norm)
    rank = 2 if name[-1] == "2" else signal.ndim if sizes is None else len(sizes)
    axes = list(range(-rank, 0)) if axes is None else axes.tolist()
    defaults = [signal.shape[axis] for axis in axes]
    defaults[-1] = 2 * defaults[-1] - 2 if name.startswith("irfft") else defaults[-1]
    sizes = defaults if sizes is None else np.where(sizes == -1, defaults, sizes).tolist()
    return function(signal, sizes, axes, norm)


def _compute_tensorflow_fft(function: Callable[..., Any], signal: Array, lengths: Array) -> Any:
    return function(signal, lengths.tolist(), list(range(-len(lengths), 0)))


def _shift_spectrum(function: Callable[..., Any], spectrum: Array, axes: Any = None) -> Any:
    return function(spectrum, axes if axes is None else axes.tolist())


def _to_pairs(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1)


def _to_signal(array: Array) -> Array:
    """The experimental operators take [batch, n], or a last axis of one or two components."""
    return array if array.ndim == 2 else array @ np.array([1, 1j])[: array.shape[-1]]


def _compute_stft(signal: Array, window: Any, length: int, hop: int, onesided: int) -> Array:
    starts = range(0, signal.shape[1] - length + 1, hop)
    frames = np.stack([signal[:, start : start + length] for start in starts], 1)
    spectrum = np.fft.fft(frames * (1 if window is None else window))
    return spectrum[..., : length // 2 + 1 if onesided else length]


def _compute_experimental_dft(signal: Array, onesided: int = 0, **_: Any) -> Array:
    bin_count = signal.shape[1] // 2 + 1 if onesided else None
    return _to_pairs(np.fft.fft(_to_signal(signal), axis=1)[:, :bin_count])


def _compute_experimental_stft(signal: Array, *operands: Any, onesided: int = 1, **_: Any) -> Array:
    padded: list[Any] = [*operands, None, None]
    first, second, third = padded[:3]
    is_hop_first = first is not None and first.dtype.kind == "i"
    hop, window, length = (first, second, third) if is_hop_first else (third, first, second)
    length = len(window) if length is None else length.item()
    return _to_pairs(_compute_stft(_to_signal(signal), window, length, hop.item(), onesided))


def _compute_stft_norm(
    signal: Array, length: Array, hop: Array, window: Array, _: Array, onesided: int = 1
) -> Array:
    centered = np.pad(signal, [(0, 0), (length.item() // 2,) * 2], "reflect")
    spectrum = _compute_stft(centered, window, length.item(), hop.item(), onesided)
    return np.asarray(np.abs(spectrum) ** 2).swapaxes(1, 2)


def _compute_col2im(columns: Array, image_shape: Array, block: Array, **options: Any) -> Array:
    rank = len(image_shape)
    strides, dilations = (np.array(options.get(x, [1] * rank)) for x in ("strides", "dilations"))
    leading_pads, trailing_pads = np.reshape(options.get("pads", [0] * 2 * rank), (2, rank))
    padded_shape = image_shape + leading_pads + trailing_pads
    block_counts = (padded_shape - (block - 1) * dilations - 1) // strides + 1
    blocks = columns.reshape(len(columns), -1, *block, *block_counts)
    image = np.zeros((*blocks.shape[:2], *padded_shape), columns.dtype)
    for tap in np.ndindex(*block):
        starts = tap * dilations
        slices = map(slice, starts, starts + (block_counts - 1) * strides + 1, strides)
        image[:, :, *slices] += blocks[:, :, *tap]
    return image[:, :, *map(slice, leading_pads, leading_pads + image_shape)]


_FUNCTIONS_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "experimental::DFT": _compute_experimental_dft,
    "experimental::IDFT": lambda x, **_: _to_pairs(np.fft.ifft(_to_signal(x), axis=1)),
    "experimental::STFT": _compute_experimental_stft,
    "contrib::StftNorm": _compute_stft_norm,
    "Col2Im": _compute_col2im,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"RFFT{x}": partial(_compute_tensorflow_fft, np.fft.rfftn) for x in ("", "2D", "3D")},
    **{f"IRFFT{x}": partial(_compute_tensorflow_fft, np.fft.irfftn) for x in ("", "2D", "3D")},
    **{
        f"{name}{suffix}": partial(function, axes=range(-rank, 0))
        for name, function in (("FFT", np.fft.fftn), ("IFFT", np.fft.ifftn))
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
    },
    "Angle": lambda x: np.angle(x + 0),  # The sum clears the signs of zeros, which are arbitrary.
    "Div": np.divide,
    "Exp": np.exp,
    "fft_fftshift": partial(_shift_spectrum, np.fft.fftshift),
    "fft_ifftshift": partial(_shift_spectrum, np.fft.ifftshift),
    "view_as_real": _to_pairs,
    "view_as_complex": lambda x: x[..., 0] + 1j * x[..., 1],
    "ComplexAbs": lambda x: np.abs(x) if np.iscomplexobj(x) else np.hypot(*x),
    **dict.fromkeys(("complex", "Complex"), lambda real, imaginary: real + 1j * imaginary),
    **dict.fromkeys(("real", "Real"), np.real),
    **dict.fromkeys(("imag", "Imag"), np.imag),
    **dict.fromkeys(("conj", "_conj", "Conj"), np.conj),
    **dict.fromkeys(("resolve_conj", "Identity"), np.asarray),
    **dict.fromkeys(("abs", "Abs"), np.abs),
    **dict.fromkeys(("mul", "Mul"), np.multiply),
    **dict.fromkeys(("add", "Add"), lambda a, b, alpha=1: a + alpha * b),
    **dict.fromkeys(("sub", "Sub"), lambda a, b, alpha=1: a - alpha * b),
}


def _get_function_name(node: onnx.NodeProto) -> str:
    return (get_foreign_name(node) or node.op_type).removeprefix("aten::").removeprefix("tf::")


def needs_numpy(node: onnx.NodeProto) -> bool:
    """onnxruntime lacks foreign operators, and its dilated Col2Im is correct only in 2-D."""
    dilations = get_attributes(node).get("dilations", [1]) if node.op_type == "Col2Im" else [1]
    return bool(get_foreign_name(node)) or (len(dilations) != 2 and max(dilations, default=1) > 1)


class NumpyEvaluator:
    """Evaluates the supported nodes of `graph` in double precision."""

    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._opset = opset
        self._complex_values = find_complex_values(graph)

    def is_supported(self, node: onnx.NodeProto) -> bool:
        return needs_numpy(node) or not self._complex_values.isdisjoint(node.input)

    def _widen_input(self, name: str, array: Any) -> Any:
        if array is None or array.dtype.kind not in "fc":
            return array
        array = array.astype(np.promote_types(array.dtype, np.float64))
        return array[..., 0] + 1j * array[..., 1] if name in self._complex_values else array

    def _convert_output(self, name: str, output: Any, dtype: Any) -> Array:
        output = _to_pairs(output) if name in self._complex_values else np.asarray(output)
        return np.array(output, dtype if output.dtype.kind == "f" else None, order="C")

    def __call__(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Array]:
        name = _get_function_name(node)
        operands = list(map(self._widen_input, node.input, inputs))
        torch_fft = partial(_compute_torch_fft, name.removeprefix("fft_"))
        try:
            if name in _FUNCTIONS_WITH_ATTRIBUTES:
                outputs = [_FUNCTIONS_WITH_ATTRIBUTES[name](*operands, **get_attributes(node))]
            elif name in _FUNCTIONS or needs_numpy(node):
                with np.errstate(all="ignore"):
                    outputs = [_FUNCTIONS.get(name, torch_fft)(*operands)]
            else:
                # ONNX's reference operators are NumPy calls, so they accept complex operands.
                feeds = {x: y for x, y in zip(node.input, operands, strict=True) if x}
                outputs = evaluate_node(node, feeds, self._opset)
        except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
            message = f"{name} does not accept the inputs {list(node.input)} ({error})"
            raise RunError(message, get_display_name(node)) from error
        dtypes = (x.real.dtype for x in inputs if x is not None and x.dtype.kind != "b")
        return list(map(partial(self._convert_output, dtype=next(dtypes)), node.output, outputs))
