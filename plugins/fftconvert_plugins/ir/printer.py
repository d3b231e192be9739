"""Prints a pipeline as text, with one numbered line for each operation."""

from __future__ import annotations

from collections.abc import Iterable

from ..symbolic.node import Expr, Op, walk_nodes
from .stages import Pipeline


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._texts: dict[Expr, str] = {}

    def _format_node(self, node: Expr) -> str:
        """Returns the text of a leaf or a polynomial, or else defines a number and returns it."""
        operands = [self._texts[arg] for arg in node.args]
        match node.op:
            case Op.CONSTANT | Op.BOOLEAN:
                return repr(node.attribute)
            case Op.EXTENT:
                return "buffer{}.shape[{}]".format(*node.attribute)
            case Op.TABLE:
                return f"table<{node.attribute.values.size}, {node.key[:4].hex()}>"
            case Op.SYMBOL | Op.VARIABLE:
                return str(node.attribute[0])
            case Op.BUFFER | Op.RESULT | Op.COORDINATE:
                return f"{'i' if node.op == Op.COORDINATE else node.op}{node.attribute}"
            case Op.POLYNOMIAL:
                terms = (
                    " * ".join([str(n)] * (n != 1 or not atoms) + [operands[i] for i in atoms])
                    for n, atoms in reversed(node.attribute)
                )
                return " + ".join(terms).replace("+ -", "- ") or "0"
            case Op.REDUCE:
                operands[0] = (
                    f"{node.attribute} over {operands[0]} < {self._texts[node.args[0].extent]}"
                )
        name = f"%{len(self.lines)}"
        self.lines.append(f"  {name} = {node.op.name.lower()}({', '.join(operands)})")
        return name

    def format_all(self, roots: Iterable[Expr]) -> str:
        roots = list(roots)
        for node in walk_nodes(roots, lambda node: node not in self._texts):
            if node not in self._texts:
                self._texts[node] = self._format_node(node)
        return ", ".join(self._texts[root] for root in roots)


def format_pipeline(pipeline: Pipeline) -> str:
    printer = _Printer()
    add_line = printer.lines.append
    for index, tensor in enumerate((*pipeline.inputs, *pipeline.outputs)):
        role = "input" if index < len(pipeline.inputs) else "output"
        add_line(f"{role} buffer{index}: {tensor.dtype}[{printer.format_all(tensor.shape)}]")
    for requirement in pipeline.requirements:
        add_line(f"require {printer.format_all([requirement.condition])}: {requirement.message!r}")
    for stage, domain in zip(pipeline.stages, pipeline.domains, strict=False):
        parameters = [
            f"{name}={f'({printer.format_all(value)})' if name in ('values', 'lengths') else value}"
            for name, value in vars(stage).items()
            if name not in ("stores", "weights")
        ]
        add_line(
            f"{type(stage).__name__}({', '.join(parameters)}) over [{printer.format_all(domain)}]"
        )
        for store in stage.stores:
            offset, value, condition = (
                printer.format_all([root]) for root in (store.offset, store.value, store.condition)
            )
            add_line(f"  store buffer{store.buffer}[{offset}] = {value} if {condition}")
    return "\n".join(printer.lines) + "\n"


def format_expressions(roots: Iterable[Expr]) -> str:
    printer = _Printer()
    results = printer.format_all(roots)
    return "\n".join([*printer.lines, f"  {results}"])
