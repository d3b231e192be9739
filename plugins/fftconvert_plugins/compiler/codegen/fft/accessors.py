"""Loaders and storers: how the FFT core reads its input rows and writes its output rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....ir.fft_spec import ElementFormat, StoredRange
from ...planning.layout import select_row_pitch
from ...planning.plan import Plan
from ..index import Condition, Index, join_and, join_or, select_index
from ..values import Complex, Real
from ..writer import KernelWriter

type Read = Callable[[Sequence[Index]], list[Complex]]
type Write = Callable[[Index, Complex], None]
type MapValue = Callable[[Index, Complex], Complex]


class TileRows(NamedTuple):
    """Where rows lie in the tile, in complex values."""

    get_start: Callable[[Index], Index]
    stride: int


@dataclass(frozen=True)
class Loader:
    open_row: Callable[[Index], Read]
    interleaved: bool = False
    """Whether adjacent addresses hold the same element of adjacent rows."""
    is_shared: bool = False
    """Whether it reads shared memory, which the core is about to overwrite."""
    in_place: TileRows | None = None
    """Set if the rows can be transformed in place, which saves a barrier."""

    def map_values(self, function: MapValue) -> Loader:
        def open_row(row: Index) -> Read:
            read = self.open_row(row)
            return lambda indices: list(map(function, indices, read(indices)))

        return replace(self, open_row=open_row)


@dataclass(frozen=True)
class Filter:
    """Maps each bin between the two transforms of a round trip."""

    open_row: Callable[[Index], MapValue]
    interleaved: bool = False


@dataclass(frozen=True)
class Storer:
    open_row: Callable[[Index], Write]
    interleaved: bool = False
    is_shared: bool = False
    has_row: Callable[[Index], Condition] = lambda row: True
    """False for the rows of a partial last block that lie past the end of the batch."""

    def map_values(self, function: MapValue) -> Storer:
        def open_row(row: Index) -> Write:
            write = self.open_row(row)
            return lambda index, value: write(index, function(index, value))

        return replace(self, open_row=open_row)


@dataclass(frozen=True)
class SharedRows:
    """Rows in shared memory."""

    code: KernelWriter
    get_pointer: Callable[[Index], str]
    format: ElementFormat
    stored: StoredRange
    stride: int
    """The distance between two elements of a row, in floats."""
    interleaved: bool = False

    def _locate_element(self, pointer: str, index: Index) -> tuple[str, Condition]:
        """Returns the address of an element, and whether it is stored."""
        stored = self.stored
        is_stored = index < stored.length
        index = index.narrow_bounds(0, stored.length - 1)
        if gap := stored.length - stored.count:
            in_head = index < stored.head
            is_stored = join_and(is_stored, join_or(in_head, index >= stored.length - stored.tail))
            index = select_index(in_head, index, index - gap) if stored.tail else index
        return f"{pointer} + {index * self.stride}", is_stored

    def _list_transfers(self, element: Index) -> list[tuple[Index, int]]:
        """Returns the index and the number of floats of each access that `element` needs."""
        if self.format is not ElementFormat.PACKED:
            return [(element, 2 if self.format is ElementFormat.COMPLEX else 1)]
        return (
            [(element * 2, 2)]
            if self.stored.length % 2 == 0
            else [(element * 2, 1), (element * 2 + 1, 1)]
        )

    def _read_element(self, pointer: str, element: Index) -> Complex:
        parts: list[Real] = []
        for index, width in self._list_transfers(element):
            if width == 2:
                return self.code.load_pair(*self._locate_element(pointer, index))
            parts.append(self.code.load_real(*self._locate_element(pointer, index)))
        return Complex(*parts) if len(parts) == 2 else Complex.from_real(parts[0])

    def _write_element(self, pointer: str, element: Index, value: Complex) -> None:
        for first, (index, width) in enumerate(self._list_transfers(element)):
            address, is_stored = self._locate_element(pointer, index)
            parts = (value.re, value.im)[first : first + width]
            with self.code.open_if(is_stored):
                self.code.add_line(f"store{width}({address}, {', '.join(map(str, parts))});")

    def make_loader(self) -> Loader:
        def open_row(row: Index) -> Read:
            pointer = self.code.define_variable(self.get_pointer(row))
            return lambda elements: [self._read_element(pointer, element) for element in elements]

        return Loader(open_row, self.interleaved, is_shared=True)

    def make_storer(self) -> Storer:
        def open_row(row: Index) -> Write:
            pointer = self.code.define_variable(self.get_pointer(row))
            return lambda element, value: self._write_element(pointer, element, value)

        return Storer(open_row, self.interleaved, is_shared=True)


def select_shared_pitch(
    plan: Plan, length: int, element_format: ElementFormat, threads_per_row: int = 1
) -> int:
    pair_count = length if element_format is ElementFormat.COMPLEX else (length + 1) // 2
    return select_row_pitch(pair_count, threads_per_row, plan.shared_budget // (8 * plan.rows))


def allocate_shared_rows(
    code: KernelWriter,
    plan: Plan,
    length: int,
    element_format: ElementFormat = ElementFormat.COMPLEX,
    threads_per_row: int = 1,
) -> SharedRows:
    """Returns rows in natural order, which overlay the core's tile."""
    pitch = select_shared_pitch(plan, length, element_format, threads_per_row)
    code.reserve_shared(plan.rows * pitch)
    stride = 2 if element_format is ElementFormat.COMPLEX else 1
    return SharedRows(
        code,
        lambda row: f"tile + {row * pitch}",
        element_format,
        StoredRange(length, length),
        stride,
    )
