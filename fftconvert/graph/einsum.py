"""MatMul, Gemm and Einsum in Einsum notation."""

from collections.abc import Sequence

from .ir import Node, get_op_type, get_rank

type Subscripts = list[int]
"""A label for each axis. Labels that the result lacks are summed over."""


def _get_equation(node: Node, ranks: Sequence[int]) -> str:
    if get_op_type(node) == "Einsum":
        return str(node.attrs["equation"]).replace(" ", "")
    if get_op_type(node) == "Gemm":
        left = "ki" if node.attrs.get("transA") else "ik"
        return f"{left},{'jk' if node.attrs.get('transB') else 'kj'}->ij"
    # A MatMul operand of rank 1 has no row axis (left) or no column axis (right).
    rows = "i" if ranks[0] > 1 else ""
    columns = "j" if ranks[1] > 1 else ""
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _parse_term(term: str, ellipsis_rank: int) -> Subscripts:
    """The axes of an ellipsis are numbered from the last, in the order that they broadcast."""
    ellipsis = range(ellipsis_rank)[::-1]
    return [label for letter in term for label in (ellipsis if letter == "." else [ord(letter)])]


def parse_subscripts(node: Node, ranks: Sequence[int]) -> list[Subscripts] | None:
    """Return the subscripts of each operand and then of the result.

    Returns None if the equation of `node` does not fit operands of `ranks`.
    """
    inputs, arrow, output = _get_equation(node, ranks).replace("...", ".").partition("->")
    if len(terms := inputs.split(",")) != len(ranks):
        return None
    if not arrow:  # The implicit result has the letters that occur once, in alphabetical order.
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    ellipsis_ranks = [n - len(term.replace(".", "")) for n, term in zip(ranks, terms, strict=True)]
    operands = list(map(_parse_term, terms, ellipsis_ranks))
    result = _parse_term(output, max(ellipsis_ranks))
    is_valid = list(map(len, operands)) == list(ranks) and set(result) <= set().union(*operands)
    return [*operands, result] if is_valid else None


def get_product_subscripts(node: Node) -> tuple[Subscripts, Subscripts, Subscripts] | None:
    """Return the subscripts of the two operands and the result, if no axis is a diagonal."""
    ranks = [get_rank(value) for value in node.inputs[:2]]
    subscripts = parse_subscripts(node, ranks) if len(ranks) == 2 and all(ranks) else None
    if subscripts is None or any(len(set(labels)) < len(labels) for labels in subscripts):
        return None
    left, right, result = subscripts
    return left, right, result
