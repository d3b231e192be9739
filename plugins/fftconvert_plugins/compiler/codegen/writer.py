"""Collects the lines, parameters and tables of one kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...ir.expr import Buffer, Table
from ...runtime.program import KERNEL_NAME
from ...symbolic.integers import Int, make_variable, to_int
from ..planning.search import Plans
from ..scheduling.builder import ScheduleBuilder
from ..scheduling.schedule import BufferRef, KernelCall, KernelSource
from .index import Condition, Index, to_index
from .values import Complex, Real

WARP_SIZE = 32
_PRELUDE = (resources.files(__package__) / "prelude.cuh").read_text(encoding="utf-8")


class KernelWriter:
    """A kernel takes as parameters the buffers and the uniform integers that its code uses."""

    def __init__(self, builder: ScheduleBuilder, threads: int) -> None:
        self.builder = builder
        self.threads = threads
        self.shared_floats = 0
        self.static_shared_bytes = 0
        self.streamed_buffers: set[int] = set()
        """Buffers that are read once, and so need not stay in the L2 cache."""
        self._lines: list[str] = []
        self._depth = 1
        self._names = (f"v{serial}" for serial in itertools.count())
        self._is_written: dict[int, bool] = {}
        self._uniform_names: dict[Int, str] = {}
        self._scalar_names: dict[str, None] = {}
        self._table_offsets: dict[bytes, int] = {}
        self._index_type = "long long" if builder.options.wide_indices else "int"
        self.zero = Complex.from_real(self.wrap_real("0.0f") * 0)
        self.thread = Index("(int)threadIdx.x", 0, 0, threads - 1)
        self.block = Index(f"({self._index_type})blockIdx.x", 0, 0)
        if builder.launch_count % 2:
            # Every other kernel runs its blocks in reverse, and so starts with data that is in L2.
            block_count = Index(f"({self._index_type})gridDim.x", 0, 1)
            self.block = self.define_index(block_count - 1 - self.block).narrow_bounds(0, math.inf)

    def get_pointer(self, source: Buffer | Table, *, is_written: bool = False) -> str:
        if isinstance(source, Table):
            return self.add_table(source.values)
        self._is_written[source.index] = is_written or self._is_written.get(source.index, False)
        return f"b{source.index}"

    def add_scalar(self, name: str) -> Index:
        self._scalar_names[name] = None
        return Index(name, 0, 0)

    def get_uniform(self, value: Int) -> Index:
        """Returns an integer that depends only on extents, and so is computed on the host."""
        if value.static_value is not None:
            return to_index(value.static_value)
        return self.add_scalar(
            self._uniform_names.setdefault(value, f"n{len(self._uniform_names)}")
        )

    def add_table(self, values: ArrayLike) -> str:
        """Returns a pointer to `values`. They are data, so changing them compiles nothing."""
        array: NDArray[Any] = np.asarray(values)
        data = array.astype(np.complex64 if np.iscomplexobj(array) else np.float32).tobytes()
        data += bytes(-len(data) % 128)
        offset = self._table_offsets.setdefault(data, sum(map(len, self._table_offsets)) // 4)
        return f"(table + {offset})"

    def invalidate_tables(self) -> None:
        """Makes the compiler load constants again, instead of keeping them live in registers."""
        self.add_line("table += 32 * blockIdx.y;")  # Always zero, which the compiler cannot prove.

    def reserve_shared(self, float_count: int) -> None:
        self.shared_floats = max(self.shared_floats, float_count)

    def declare_shared_array(self, float_count: int) -> str:
        name = next(self._names)
        self.static_shared_bytes += 4 * float_count + 16
        self.add_line(f"__shared__ float {name}[{float_count}];")
        return name

    def add_line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def add_barrier(self) -> None:
        self.add_line("__syncthreads();")

    def define_variable(self, source: str, declaration: str = "const auto") -> str:
        name = next(self._names)
        self.add_line(f"{declaration} {name} = {source};")
        return name

    def _define_float(self, source: str) -> str:
        return self.define_variable(source, "const float")

    def wrap_real(self, name: str) -> Real:
        return Real(self._define_float, name)

    def define_real(self, source: str) -> Real:
        return self.wrap_real(self._define_float(source))

    def define_index(self, index: Index) -> Index:
        if not index.base or index.base.isidentifier():
            return index
        return Index(self.define_variable(index.base), index.offset, index.low, index.high)

    def to_symbolic(self, index: Index) -> Int:
        """Returns `index` as an integer that can be substituted into expressions."""
        index = self.define_index(index)
        if not index.base:
            return to_int(index.offset)
        return (
            make_variable(index.base, index.low - index.offset, index.high - index.offset)
            + index.offset
        )

    def load_real(
        self, address: str, guard: Condition = True, *, is_streaming: bool = False
    ) -> Real:
        if guard is False:
            return self.zero.re
        load = f"load1{'_streaming' * is_streaming}({address})"
        return self.define_real(load if guard is True else f"{guard} ? {load} : 0.0f")

    def load_pair(
        self, address: str, guard: Condition = True, *, is_streaming: bool = False
    ) -> Complex:
        if guard is False:
            return self.zero
        load = f"load2{'_streaming' * is_streaming}({address})"
        name = self.define_variable(load if guard is True else f"{guard} ? {load} : float2{{}}")
        return Complex(self.wrap_real(f"{name}.x"), self.wrap_real(f"{name}.y"))

    def load_complex(self, pointer: str, index: Index) -> Complex:
        return self.load_pair(f"{pointer} + {index * 2}")

    @contextmanager
    def open_scope(self, heading: str) -> Iterator[None]:
        self.add_line(f"{heading} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add_line("}")

    @contextmanager
    def open_if(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
            return
        start = len(self._lines)
        with self.open_scope(f"if ({condition})"):
            yield
        if condition is False:
            del self._lines[start:]

    @contextmanager
    def open_loop(
        self, start: Index | int, stop: Index | int, step: int = 1, *, unroll: int
    ) -> Iterator[Index]:
        name = next(self._names)
        self.add_line(f"#pragma unroll {unroll}")
        with self.open_scope(f"for (int {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield Index(name, 0, to_index(start).low, to_index(stop).high - 1)

    def add_branches(
        self, *branches: tuple[Condition, Callable[[], Sequence[Complex]]]
    ) -> list[Complex]:
        """Returns the values of the first branch whose condition holds; undefined if none does."""
        branches = tuple(branch for branch in branches if branch[0] is not False)
        if branches[0][0] is True:
            return list(branches[0][1]())
        prefix = next(self._names)
        start = len(self._lines)
        nonzero_parts: set[int] = set()
        for index, (condition, compute_values) in enumerate(branches):
            test = "" if condition is True else f"if ({condition})"
            with self.open_scope(f"else {test}" if index else test):
                parts = [part for value in compute_values() for part in (value.re, value.im)]
                nonzero_parts.update(i for i, part in enumerate(parts) if part.factor)
                for i, part in enumerate(parts):
                    self.add_line(f"{prefix}_{i} = {part};")
        names = [f"{prefix}_{i}" for i in range(len(parts))]
        self._lines.insert(start, f"{'  ' * self._depth}float {', '.join(names)};")
        results = (self.wrap_real(name) * (i in nonzero_parts) for i, name in enumerate(names))
        return [Complex(*pair) for pair in itertools.batched(results, 2)]

    def build_call(self, blocks: Int, plans: Plans = (), **scalars: Int) -> KernelCall:
        """`scalars` gives the value of each name that was passed to `add_scalar`."""
        dtypes = self.builder.dtypes
        parameters = [
            f"{'' if is_written else 'const '}{dtypes[index].cuda_name}* __restrict__ b{index}"
            for index, is_written in self._is_written.items()
        ]
        parameters.append("const float* __restrict__ table")
        parameters += [f"const {self._index_type} {name}" for name in self._scalar_names]
        resident_blocks = plans[0].resident_blocks if plans else 1
        heading = (
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {resident_blocks})\n'
            f"{KERNEL_NAME}({', '.join(parameters)}) {{"
        )
        source = "\n".join([_PRELUDE, heading, *self._lines, "}\n"])
        table = b"".join(self._table_offsets) or bytes(4)
        kernel = KernelSource(
            source, self.threads, 4 * self.shared_floats, table, tuple(self._scalar_names), plans
        )
        scalars |= {name: value for value, name in self._uniform_names.items()}
        return KernelCall(kernel, blocks, tuple(map(BufferRef, self._is_written)), scalars)
