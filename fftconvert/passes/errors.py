"""The exceptions by which a pass rejects a node."""

from ..errors import ConversionError
from ..graph.ir import Node
from ..graph.protos import get_display_name


class UnsupportedNodeError(ConversionError):
    """Stops the conversion. `reason` completes a sentence about `node`; `hint` is the remedy."""

    def __init__(self, node: Node, reason: str, hint: str) -> None:
        super().__init__(f"{node.op} node '{get_display_name(node.proto)}' {reason}; {hint}.")
        self.node = node


class NearMatchError(Exception):
    """A node resembles a pattern but does not match it. The message becomes a report note."""

    def __init__(self, node: Node, pattern: str, reason: str) -> None:
        super().__init__(f"{node.op} '{get_display_name(node.proto)}' is not {pattern}: {reason}.")
