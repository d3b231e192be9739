"""Both launchers replay a program of fftconvert 0.2.0 as that release did."""

import json

from fftconvert_plugins.runtime.program import deserialize_program, serialize_program

from ..plugins.stored import FIXTURES_0_2, read_packaged_program

BODY = slice(8, None)
"""What follows the magic and the format number."""


def test_a_stored_program_makes_the_stored_driver_calls(replay, reader):
    """In this program, each kernel's image is the text that the fake driver expects."""
    program = (FIXTURES_0_2 / "round_trip.program").read_bytes()
    commands, expected = zip(
        *json.loads((FIXTURES_0_2 / "driver_calls.json").read_text()), strict=True
    )
    assert replay(reader, program, *commands[1:]) == list(expected)
    assert serialize_program(deserialize_program(program))[BODY] == program[BODY]


def test_a_packaged_program_loads(replay, reader):
    program = read_packaged_program()
    calls = replay(reader, program, "shapes 4 3 7 6 2 4 3 7 6 2", quiet=1)
    assert calls == [[], ["workspace 2048"]]
    assert serialize_program(deserialize_program(program))[BODY] == program[BODY]
