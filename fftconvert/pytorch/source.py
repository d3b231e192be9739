"""The source of an export: the module, its traced program and its example inputs."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..errors import UsageError
from ..files import wrap_os_errors
from .axes import (
    DynamicAxis,
    Sizes,
    collect_declared_dims,
    find_dynamic_axes,
    get_example_sizes,
    remove_dim_constraints,
)
from .capture import Tracer, find_constant_weights, use_evaluation_mode
from .conditions import Condition, SymbolTable, make_conditions, make_symbol_table
from .failures import summarize_error, translate_errors

type Example = tuple[tuple[Any, ...], dict[str, Any]]
_OUTPUT_TYPES = Tensor, int, float


def _list_tensors(example: Example) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, Tensor)]


def _substitute_copies(example: Example, tensors: Sequence[Tensor]) -> Any:
    """Return `example` with copies of `tensors`, since a module may mutate its inputs."""
    replacements = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(replacements).detach().clone(), example)


def is_constant_signal(tensor: Tensor) -> bool:
    """Whether `tensor` is an example such as `torch.zeros(1, 16000)`, which hides most errors."""
    is_signal = (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 1
    return is_signal and bool((tensor == tensor.flatten()[0]).all())


@dataclass(frozen=True)
class Reference:
    """The outputs that the module itself computes from `inputs`, whose shapes `sizes` define."""

    sizes: Sizes
    inputs: list[Tensor]
    outputs: list[Tensor]


def _format_output_key(path: Sequence[Any]) -> str:
    """Join the dictionary keys, field names and indices in the pytree `path` of an output."""
    steps = [str(getattr(s, "key", getattr(s, "name", getattr(s, "idx", "")))) for s in path]
    is_named = steps and not steps[0].isdigit()
    return "_".join(steps if is_named else ["output", *steps])


@dataclass(frozen=True)
class TracedModule:
    module: torch.nn.Module
    program: ExportedProgram
    example: Example
    axes: list[DynamicAxis]
    dynamic_shapes: Any = None
    symbols: SymbolTable = field(default_factory=dict)
    path: Sequence[Condition] = ()
    """The conditions that tracing assumed, in order. A program checks its own, so it has none."""
    make_tracer: Callable[[], Tracer] = lambda: Tracer({}, {})

    @property
    def example_sizes(self) -> Sizes:
        return get_example_sizes(self.axes)

    @property
    def tensors(self) -> list[Tensor]:
        return _list_tensors(self.example)

    def run_module(self, tensors: Sequence[Tensor], call_count: int = 1) -> list[Tensor]:
        """Call the module `call_count` times on `tensors`, and return the last call's outputs."""
        with use_evaluation_mode(self.module):
            for _ in range(call_count):
                args, kwargs = _substitute_copies(self.example, tensors)
                leaves = pytree.tree_leaves(self.module(*args, **kwargs))
        return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, _OUTPUT_TYPES)]

    def get_shapes(self, sizes: Sizes) -> list[list[int]]:
        """Return the shape of each input tensor at `sizes`."""
        shapes = [list(tensor.shape) for tensor in self.tensors]
        for axis in self.axes:
            shapes[axis.input_index][axis.index] = axis.get_extent(sizes)
        return shapes

    def try_run(self, sizes: Sizes) -> Reference | None:
        """Run the module on the example, tiled or cropped to `sizes`. None if the module raises."""
        tensors = self.tensors
        for axis in self.axes:
            tensor = tensors[axis.input_index]
            indices = torch.arange(axis.get_extent(sizes), device=tensor.device)
            indices %= tensor.shape[axis.index]
            tensors[axis.input_index] = tensor.index_select(axis.index, indices)
        tensors = [torch.rand_like(x) if is_constant_signal(x) else x for x in tensors]
        with contextlib.suppress(Exception):  # A module may reject a shape with any exception.
            return Reference(sizes, tensors, self.run_module(tensors))
        return None

    def retrace(self, sizes: Sizes) -> tuple[ExportedProgram | Exception, list[Condition]]:
        """Trace the module at `sizes`. Returns the program or the error, and the path taken."""
        with FakeTensorMode():
            tensors = [
                torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
                for tensor, shape in zip(self.tensors, self.get_shapes(sizes), strict=True)
            ]
        args, kwargs = _substitute_copies(self.example, tensors)
        tracer = self.make_tracer()
        try:
            result = tracer.capture(self.module, args, kwargs, self.dynamic_shapes)
        except Exception as error:  # A module may reject a shape with any exception.
            result = error
        # Symbols are named after their input axes, so every trace has the same ones.
        return result, make_conditions(tracer.guards, self.symbols, has_branches=True)

    def get_output_keys(self) -> list[str]:
        """Return each output's key in a dictionary or a named tuple, or else `output_<index>`."""
        results = self.program.graph.output_node().args[0]
        spec = self.program.call_spec.out_spec
        nested = spec.unflatten(results[len(results) - spec.num_leaves :])
        leaves = pytree.tree_leaves_with_path(nested)
        return [
            _format_output_key(path)
            for path, leaf in leaves
            if isinstance(leaf, (torch.fx.Node, *_OUTPUT_TYPES))
        ]


def _load_program(path: Path) -> ExportedProgram:
    with wrap_os_errors("read", path), path.open("rb") as file:
        hint = "save one with torch.export.save"
        if not zipfile.is_zipfile(file):
            raise UsageError(f"{path} is truncated or is not an exported program; {hint}.")
        try:
            if member := (archive := zipfile.ZipFile(file)).testzip():
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
        except (zipfile.BadZipFile, zlib.error, NotImplementedError, ValueError) as error:
            raise UsageError(f"{path} is damaged ({error}); save the program again.") from None
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise UsageError(f"{path} is a checkpoint or TorchScript, not a program; {hint}.")
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:  # PyTorch's errors have no common base class.
            raise UsageError(f"PyTorch cannot load {path}: {summarize_error(error)}.") from error


def trace_module(
    module: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> TracedModule:
    if isinstance(module, str | os.PathLike):
        module = _load_program(Path(module))
    if not isinstance(module, torch.nn.Module | ExportedProgram):
        kinds = "a torch.nn.Module, an ExportedProgram or the path of a .pt2 file"
        raise UsageError(f"`module` must be {kinds}, not {type(module).__name__}.")
    if args is None and kwargs is None:
        if not isinstance(module, ExportedProgram) or module.example_inputs is None:
            raise UsageError("`args` is missing, and `module` stores no example inputs.")
        args, kwargs = module.example_inputs
    if not isinstance(args, tuple | list):
        args = () if args is None else (args,)
    positional = tuple(args)
    example: Example = positional, dict(kwargs or {})
    example = _substitute_copies(example, _list_tensors(example))
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise UsageError("dynamic_shapes must be None for a program, which declares its own.")
        return TracedModule(
            module.module(), module, example, find_dynamic_axes(module, _list_tensors(example), {})
        )
    # Run first, so that a cache outside the module is filled with real tensors, not traced ones.
    with translate_errors("run the module on the example"):
        copies = _substitute_copies(example, _list_tensors(example))
        make_tracer = partial(Tracer, find_constant_weights(module, *copies), {})
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection identifies tensors by `id`.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, positional, kwargs)
    tracer = make_tracer()
    unconstrained_shapes = remove_dim_constraints(dynamic_shapes)
    with translate_errors("trace the module"):
        program = tracer.capture(module, example[0], example[1], unconstrained_shapes)
    declared_dims = collect_declared_dims(module, example[0], example[1], dynamic_shapes)
    axes = find_dynamic_axes(program, _list_tensors(example), declared_dims)
    symbols = make_symbol_table(program, axes)
    path = make_conditions(tracer.guards, symbols, has_branches=True)
    return TracedModule(
        module, program, example, axes, unconstrained_shapes, symbols, path, make_tracer
    )
