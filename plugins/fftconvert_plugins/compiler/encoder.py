"""Encodes symbolic integers and conditions as the instructions that a program evaluates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial, reduce

from ..runtime.program import Opcode, Slot
from ..symbolic.integers import Int, to_int
from ..symbolic.node import Expr, Op, walk_nodes

_BINARY_OPCODES = {Op.QUOTIENT: Opcode.FLOOR_DIV, Op.INT_MIN: Opcode.MIN, Op.INT_MAX: Opcode.MAX}


class FormulaEncoder:
    """Numbers each distinct instruction once. A condition is encoded as 0 or 1."""

    def __init__(self, extents: Mapping[Expr, Int]) -> None:
        self.instructions: dict[tuple[int, int, int], Slot] = {}
        self._extents = extents
        self._slots: dict[Expr, Slot] = {}

    def _add_instruction(self, opcode: Opcode, a: int, b: int = 0) -> Slot:
        return self.instructions.setdefault((int(opcode), int(a), int(b)), len(self.instructions))

    def _encode_node(self, node: Expr, operands: list[Slot]) -> Slot:
        add = self._add_instruction
        match node.op:
            case Op.SYMBOL:
                return add(*node.attribute[0])
            case Op.EXTENT:
                return self.encode(self._extents[node])
            case Op.BOOLEAN:
                return add(Opcode.CONSTANT, node.attribute)
            case Op.POLYNOMIAL:
                terms: list[Slot] = []
                for coefficient, atoms in node.attribute or [(0, ())]:
                    factors: list[Slot] = [operands[index] for index in atoms]
                    if coefficient != 1 or not atoms:
                        factors.append(add(Opcode.CONSTANT, coefficient))
                    terms.append(reduce(partial(add, Opcode.PROD), factors))
                return reduce(partial(add, Opcode.SUM), terms)
            case Op.LESS_THAN_ZERO:
                return add(Opcode.LESS, operands[0], self.encode(0))
            case Op.NOT:
                return add(Opcode.SUB, self.encode(1), operands[0])
            case Op.AND | Op.INDICATOR:
                return reduce(partial(add, Opcode.PROD), operands)
        return add(_BINARY_OPCODES[node.op], *operands)

    def encode(self, value: Expr | int) -> Slot:
        """`value` is uniform, so it has no SELECT: the normal form writes that as a polynomial."""
        root = value if isinstance(value, Expr) else to_int(value)
        for node in walk_nodes([root], lambda node: node not in self._slots):
            if node not in self._slots:
                self._slots[node] = self._encode_node(node, [self._slots[arg] for arg in node.args])
        return self._slots[root]

    def encode_all(self, values: Iterable[Expr | int]) -> tuple[Slot, ...]:
        return tuple(map(self.encode, values))
