"""Detects from a frame's bytecode whether it is at a branch of which one side always raises."""

import dis
from types import FrameType


def _can_return(instructions: list[dis.Instruction], start: int) -> bool:
    """Whether any path from the bytecode offset `start` returns or yields."""
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    pending = [indices[start]]
    visited = set()
    while pending:
        index = pending.pop()
        opname = instructions[index].opname
        if opname.startswith(("RETURN", "YIELD")):
            return True
        if index not in visited and opname not in ("RAISE_VARARGS", "RERAISE"):
            visited.add(index)
            if instructions[index].opcode in dis.hasjrel:
                pending.append(indices[instructions[index].argval])
            if not opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
                pending.append(index + 1)
    return False


def get_passing_value(frame: FrameType) -> bool | None:
    """If `frame` is at `assert x` or `if x: raise`, return the value of `x` that does not raise."""
    instructions = list(dis.get_instructions(frame.f_code))
    remaining = (instruction for instruction in instructions if instruction.offset >= frame.f_lasti)
    significant = (
        instruction
        for instruction in remaining
        if instruction.opname not in ("TO_BOOL", "EXTENDED_ARG")
        # Since Python 3.13, a comparison converts its own result to a bool.
        and not (instruction.opname == "COMPARE_OP" and instruction.offset == frame.f_lasti)
    )
    jump = next(significant, None)
    fallthrough = next(significant, None)
    if jump is None or fallthrough is None or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    target_returns = _can_return(instructions, jump.argval)
    if target_returns == _can_return(instructions, fallthrough.offset):
        return None
    jump_value = jump.opname.endswith("IF_TRUE")
    return jump_value if target_returns else not jump_value
