"""A concise builder of ONNX models, for the benchmarks and the tests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper


class Graph:
    """`graph.Mul(x, 2.0)` adds a node. Floats take the graph's type and integers are int64."""

    def __init__(self, dtype: DTypeLike = np.float32, opset: int = 20, prefix: str = "v") -> None:
        self.dtype = np.dtype(dtype)
        self.opset = opset
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._names = (f"{prefix}{serial}" for serial in itertools.count())

    def _make_value_info(
        self, name: str, shape: Sequence[int | str] | None, dtype: DTypeLike | None
    ) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(
            self.dtype if dtype is None else np.dtype(dtype)
        )
        return helper.make_tensor_value_info(name, element_type, shape)

    def input(
        self, name: str, shape: Sequence[int | str] | None, dtype: DTypeLike | None = None
    ) -> str:
        self.inputs.append(self._make_value_info(name, shape, dtype))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name

    def __getattr__(self, op_type: str) -> Any:
        def add_node(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            input_names = [
                value if isinstance(value, str) else self.constant(value) for value in inputs
            ]
            output_names = [next(self._names) for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(
                    op_type, input_names, output_names, f"{op_type}_{output_names[0]}", **attributes
                )
            )
            return output_names[0] if outputs == 1 else output_names

        return add_node

    def body(self, *outputs: str | tuple[str, DTypeLike]) -> onnx.GraphProto:
        pairs = [(output, None) if isinstance(output, str) else output for output in outputs]
        output_infos = [self._make_value_info(name, None, dtype) for name, dtype in pairs]
        return helper.make_graph(self.nodes, "graph", self.inputs, output_infos, self.weights)

    def model(self, *outputs: str | tuple[str, DTypeLike]) -> onnx.ModelProto:
        domains = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        imports = [helper.make_opsetid(*opset) for opset in domains.items()]
        return helper.make_model(self.body(*outputs), opset_imports=imports, ir_version=10)

    def rfft(self, x: str, axis: int, n: int | str = "") -> str:
        return self.DFT(self.Unsqueeze(x, [-1]), n, axis, onesided=1)

    def irfft(self, x: str, axis: int, n: int | str = "") -> str:
        return self.Squeeze(self.DFT(x, n, axis, inverse=1, onesided=1), [-1])

    def product(self, a: str, b: str) -> str:
        """Add the product of the complex values `a` and `b`, as PyTorch exports it."""
        (p, q), (r, s) = ([self.Slice(z, [i], [i + 1], [-1]) for i in (0, 1)] for z in (a, b))
        real = self.Sub(self.Mul(p, r), self.Mul(q, s))
        return self.Concat(real, self.Add(self.Mul(p, s), self.Mul(q, r)), axis=-1)  # type: ignore[no-any-return]
