"""Compiles a node's schedules for each architecture, and links them into a Program."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..ir.dtypes import DType
from ..ir.fft_spec import FftKind
from ..ir.stages import Tensor
from ..ops.base import SymbolicShapes
from ..runtime import program
from . import nvrtc
from .architectures import get_limits, list_compatible_architectures
from .dump import dump_node
from .encoder import FormulaEncoder
from .scheduling.schedule import CodegenOptions, CufftCall, KernelCall, KernelSource, Schedule
from .signature import Signature
from .variants import combine_variants

CUFFT_TYPES = {FftKind.C2C: 0x29, FftKind.R2C: 0x2A, FftKind.C2R: 0x2C}
type MapFunction = Callable[..., Iterable[Any]]
_logger = logging.getLogger(__name__)


class _Linker(FormulaEncoder):
    def __init__(self, signature: Signature, images: Mapping[Any, bytes]) -> None:
        super().__init__(signature.extents)
        self.blobs: dict[bytes, int] = {}
        self._images = images
        self._buffer_count = len(signature.inputs) + len(signature.output_shapes) + 1

    def _add_blob(self, data: bytes) -> int:
        return self.blobs.setdefault(data, len(self.blobs))

    def link_operands(
        self, tensors: Sequence[Tensor], shapes: SymbolicShapes
    ) -> tuple[program.Operand, ...]:
        dtypes = [DType.from_name(tensor.dtype) for tensor in tensors]
        return tuple(
            program.Operand(dtype.tensorrt_code, 2 * dtype.size, self.encode_all(shape))
            for dtype, shape in zip(dtypes, shapes, strict=True)
        )

    def _link_step(self, step: KernelCall | CufftCall, kernels: list[KernelSource]) -> program.Step:
        pointers = tuple(
            program.Pointer(index % self._buffer_count, self.encode(offset))
            for index, offset in step.buffers
        )
        if isinstance(step, CufftCall):
            direction = 1 if step.inverse else -1
            lengths = self.encode_all(step.lengths)
            return program.CufftCall(
                CUFFT_TYPES[step.kind], direction, self.encode(step.batch), pointers, lengths
            )
        scalars = self.encode_all(step.scalars[name] for name in step.kernel.scalars)
        return program.Launch(
            kernels.index(step.kernel), self.encode(step.blocks), pointers, scalars
        )

    def link_binary(
        self, architecture: int, ptx: bool, schedules: list[Schedule]
    ) -> program.Binary:
        sources = list(
            dict.fromkeys(kernel for schedule in schedules for kernel in schedule.kernels)
        )
        kernels = []
        for kernel in sources:
            image = self._add_blob(self._images[kernel.source, architecture, ptx])
            kernels.append(
                program.Kernel(
                    image, self._add_blob(kernel.table), kernel.threads, kernel.shared_bytes
                )
            )
        variants = []
        for schedule in schedules:
            steps = tuple(self._link_step(step, sources) for step in schedule.steps)
            variants.append(
                program.Variant(self.encode(schedule.guard), self.encode(schedule.workspace), steps)
            )
        shared_bytes = max((kernel.shared_bytes for kernel in kernels), default=0)
        compatible = () if ptx else list_compatible_architectures(architecture, shared_bytes)
        min_driver = nvrtc.get_min_driver_version(ptx=ptx)
        return program.Binary(architecture, compatible, min_driver, tuple(kernels), tuple(variants))


def link_program(
    signature: Signature,
    targets: Mapping[tuple[int, bool], list[Schedule]],
    map_function: MapFunction = map,
) -> program.Program:
    """The keys of `targets` are an architecture, and whether to compile PTX for it."""
    jobs = dict.fromkeys(
        (kernel.source, *target)
        for target, schedules in targets.items()
        for schedule in schedules
        for kernel in schedule.kernels
    )
    images = map_function(lambda job: nvrtc.get_image(*job), jobs)
    linker = _Linker(signature, dict(zip(jobs, images, strict=True)))
    inputs = linker.link_operands(signature.pipeline.inputs, signature.input_shapes)
    outputs = linker.link_operands(signature.pipeline.outputs, signature.output_shapes)
    preconditions = tuple(
        program.Precondition(linker.encode(precondition.condition), precondition.message)
        for precondition in signature.preconditions
    )
    binaries = tuple(
        linker.link_binary(*target, schedules) for target, schedules in targets.items()
    )
    own_workspace = -1
    if signature.own_workspace:
        sizes = (schedule.workspace for schedules in targets.values() for schedule in schedules)
        own_workspace = max((signature.evaluate_at_max(size) or 0 for size in sizes), default=0)
    formulas = tuple(linker.instructions)
    return program.Program(
        formulas, tuple(linker.blobs), inputs, outputs, preconditions, own_workspace, binaries
    )


def compile_program(
    signature: Signature,
    architectures: Sequence[int],
    *,
    ptx: bool = True,
    map_function: MapFunction = map,
    other_profiles: Sequence[Signature] = (),
) -> program.Program:
    """Compiles cubins for `architectures` and, with `ptx`, PTX for the oldest of them.

    With no architectures, the program only computes output shapes. `map_function` runs NVRTC.
    `other_profiles` are the signatures of the same node in further optimization profiles.
    """
    targets = [(architecture, False) for architecture in sorted(architectures, reverse=True)]
    targets += [(min(architectures), True)] if ptx and architectures else []
    schedules = {
        (architecture, is_ptx): combine_variants(
            [signature, *other_profiles], CodegenOptions(get_limits(architecture, ptx=is_ptx))
        )
        for architecture, is_ptx in targets
    }
    if architectures:
        _logger.info(
            "Compiling %s at %s for %s", signature.op.NAME, signature.inputs, architectures
        )
        dump_node(signature, schedules)
    return link_program(signature, schedules, map_function)
