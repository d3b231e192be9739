"""Evaluates a program's formulas at given shapes. It needs no GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from ..errors import ProgramError
from .program import Opcode, Program, Slot

type Shapes = Sequence[Sequence[int]]
type Values = tuple[int, ...]
"""The value of each slot."""

_PYTHON_TEMPLATES = {
    Opcode.SUM: "v{a} + v{b}",
    Opcode.PROD: "v{a} * v{b}",
    Opcode.MAX: "v{a} if v{a} > v{b} else v{b}",
    Opcode.MIN: "v{a} if v{a} < v{b} else v{b}",
    Opcode.SUB: "v{a} - v{b}",
    Opcode.EQUAL: "1 if v{a} == v{b} else 0",
    Opcode.LESS: "1 if v{a} < v{b} else 0",
    # The formulas of variants that do not apply are evaluated too, so x / 0 is 0.
    Opcode.FLOOR_DIV: "v{b} and v{a} // v{b}",
    Opcode.CEIL_DIV: "v{b} and -(-v{a} // v{b})",
    Opcode.CONSTANT: "{a}",
    Opcode.INPUT_EXTENT: "inputs[{a}][{b}]",
    Opcode.OUTPUT_EXTENT: "outputs[{a}][{b}]",
    Opcode.PROCESSOR_COUNT: "processor_count",
}


def make_getter(slots: Sequence[Slot]) -> Callable[[Values], Values]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return lambda values: (values[slots[0]],) if slots else ()


def _compile_formulas(program: Program) -> Callable[[Shapes, Shapes, int], Values]:
    """Straight-line Python is ten times as fast as a loop. Only integers enter its source."""
    lines = ["def evaluate(inputs, outputs, processor_count):"]
    for slot, (opcode, a, b) in enumerate(program.formulas):
        lines.append(f" v{slot} = {_PYTHON_TEMPLATES[Opcode(opcode)].format(a=int(a), b=int(b))}")
    lines.append(f" return ({''.join(f'v{slot},' for slot in range(len(program.formulas)))})")
    namespace: dict[str, Any] = {}
    exec("\n".join(lines), namespace)
    function: Callable[[Shapes, Shapes, int], Values] = namespace.pop("evaluate")
    return function


class FormulaEvaluator:
    def __init__(self, program: Program) -> None:
        tensors = *program.inputs, *program.outputs
        self._program = program
        self._evaluate = _compile_formulas(program)
        self._ranks = [len(tensor.shape) for tensor in tensors]
        self._shape_getters = [make_getter(tensor.shape) for tensor in tensors]
        self._get_preconditions = make_getter([p.condition for p in program.preconditions])

    def get_output_shapes(self, inputs: Shapes, shape_input: int = 0) -> list[Values]:
        outputs = [(shape_input,) * len(tensor.shape) for tensor in self._program.outputs]
        values = self._evaluate(inputs, outputs, 1)
        return [get_shape(values) for get_shape in self._shape_getters[len(inputs) :]]

    def get_workspace_bytes(self, inputs: Shapes, outputs: Shapes) -> int:
        """Returns the workspace to request from TensorRT for a profile's largest shapes."""
        values = self._evaluate(inputs, outputs, 1)
        sizes = (values[v.workspace] for binary in self._program.binaries for v in binary.variants)
        return max(sizes, default=0) if self._program.own_workspace < 0 else 0

    def evaluate_checked(self, inputs: Shapes, outputs: Shapes, processor_count: int) -> Values:
        """Raises ProgramError unless the node can run on these shapes."""
        shapes = [*inputs, *outputs]
        if list(map(len, shapes)) != self._ranks:
            raise make_shape_error("the program was compiled for other ranks", inputs, outputs)
        values = self._evaluate(inputs, outputs, processor_count)
        if not all(self._get_preconditions(values)):
            violated = next(p for p in self._program.preconditions if not values[p.condition])
            raise make_shape_error(violated.message, inputs, outputs)
        if [get_shape(values) for get_shape in self._shape_getters] != list(map(tuple, shapes)):
            raise make_shape_error("the program was compiled for other shapes", inputs, outputs)
        return values


def make_shape_error(reason: str, inputs: Shapes, outputs: Shapes) -> ProgramError:
    texts = (" ".join(str(list(shape)) for shape in shapes) for shapes in (inputs, outputs))
    return ProgramError(f"{reason}, at {' -> '.join(texts)}")
