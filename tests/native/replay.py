"""Drives the Python reader by commands on standard input, as replay.cpp drives the C++ one."""

import ctypes
import itertools
import sys
from pathlib import Path

from fftconvert_plugins.errors import PLUGIN_ERRORS
from fftconvert_plugins.runtime.evaluator import FormulaEvaluator
from fftconvert_plugins.runtime.launcher import Launcher
from fftconvert_plugins.runtime.program import deserialize_program


class Replay:
    def run_program(self, path):
        self.program = deserialize_program(Path(path).read_bytes())
        self.launcher = Launcher(self.program)

    def run_shapes(self, text):
        integers, count = map(int, text.split()), len(self.program.inputs)
        shapes = [tuple(itertools.islice(integers, rank)) for rank in integers]
        self.launcher.set_shapes(shapes[:count], shapes[count:])
        print(
            "workspace",
            FormulaEvaluator(self.program).get_workspace_bytes(shapes[:count], shapes[count:]),
        )

    def run_enqueue(self, text):
        stream, offset = map(int, text.split())
        count = len(self.program.inputs) + len(self.program.outputs)
        self.launcher.enqueue([(i << 40) + offset for i in range(1, count + 1)], 15 << 40, stream)

    def run_close(self, text):
        self.launcher = None
        print("live", fake.fakeLiveHandles())


if __name__ == "__main__":
    fake, replay = ctypes.CDLL("libcufft.so.12"), Replay()
    for command, _, rest in (line.rstrip("\n").partition(" ") for line in sys.stdin):
        print(">", command)
        try:
            getattr(replay, f"run_{command}")(rest)
        except PLUGIN_ERRORS as error:
            print(f"error node 'n': {error}")
    assert not [name for name in sys.modules if name.startswith("fftconvert_plugins.compiler")]
