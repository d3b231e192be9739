"""Traces a module with torch.export, and restores the state of the module and of PyTorch."""

import copy
import io
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from types import FrameType, FunctionType
from typing import Any, override
from unittest import mock

import torch
from torch import Tensor
from torch._export.verifier import Verifier
from torch._functorch import predispatch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.export import ExportedProgram, _patches
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .assertions import get_passing_value
from .known_values import SYMBOLIC_TYPES, KnownValues
from .python_overrides import Namespaces, find_user_frame, override_globals, override_number_methods
from .slice_shapes import override_slice_shapes
from .trace_overrides import DYNAMIC_OVERRIDES, OVERRIDES, call_override

_FAKE_TOLIST = FakeTensor.tolist
_EINSUM_PLANNERS = re.compile(r"\bopt_einsum[/\\]|\btensorly[/\\]plugins\.py")
"""These files call int() on sizes, which would specialize them, only to order contractions."""


def _is_einsum_planner(caller: FrameType) -> bool:
    frames = itertools.islice(traceback.walk_stack(caller), 3)
    return any(_EINSUM_PLANNERS.search(frame.f_code.co_filename) for frame, _ in frames)


def _is_dynamic(args: Any) -> bool:
    leaves = pytree.tree_leaves(args)
    return any(isinstance(n, SYMBOLIC_TYPES) for x in leaves for n in getattr(x, "shape", [x]))


def _call_with_overrides(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the torch `function`, or an override of it that keeps sizes dynamic."""
    if function in OVERRIDES or (function in DYNAMIC_OVERRIDES and _is_dynamic((args, kwargs))):
        return call_override(function, args, kwargs)
    if function in (Tensor.view, Tensor.view_as):
        # The overridden transforms have other strides than PyTorch's, on which `view` depends.
        size = [*args[1:], *kwargs.values()]
        if not isinstance(size[0], torch.dtype):
            return (Tensor.reshape if function is Tensor.view else Tensor.reshape_as)(
                args[0], *size
            )
    if function is torch.einsum and _is_dynamic(args):
        with torch.backends.opt_einsum.flags(enabled=False):
            return function(*args)
    if function == Tensor.shape.__get__ and _is_einsum_planner(find_user_frame()):
        return torch.Size(n if isinstance(n, int) else n.node.hint or 1 for n in args[0].shape)
    # ONNX cannot raise, so an assertion on tensor values is assumed to pass.
    is_data_branch = function is Tensor.__bool__ and is_fake(args[0])
    if is_data_branch and (value := get_passing_value(find_user_frame())) is not None:
        return value
    return function(*args, **kwargs)


class Tracer(TorchFunctionMode):
    """Traces one call of a module. It is active in this thread alone, and only during `capture`."""

    def __init__(self, constants: Mapping[str, Tensor], namespaces: Namespaces) -> None:
        """`constants` are weights by name. `namespaces` grows by the files that convert a size."""
        super().__init__()
        self._constants = constants
        self._namespaces = namespaces
        self._values: KnownValues | None = None
        """Exists only while `forward` runs."""
        self.guards: list[Any] = []
        """The guards of the trace, even of a failed one. An operator's has a string as `sloc`."""

    @override
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In a branch of torch.cond.
            return function(*args, **(kwargs or {}))
        context = torch._guards.TracingContext.try_get()
        guards = context.fake_mode.shape_env.guards if context and context.fake_mode else []
        if context and context.fake_mode and not self.guards:
            self.guards = guards
        guard_count = len(guards)
        caller = find_user_frame()
        # PyTorch would attribute a node to the innermost `forward`, and a guard to this file.
        try:
            with torch.fx.traceback.preserve_node_meta():
                torch.fx.traceback.set_stack_trace(traceback.format_stack(caller, limit=1))
                return self._call_function(function, args, kwargs or {})
        finally:
            location = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            if function is not Tensor.__bool__:  # Its guard is a branch.
                guards[guard_count:] = [g._replace(sloc=location) for g in guards[guard_count:]]

    def _call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (values := self._values) is None:
            return _call_with_overrides(function, args, kwargs)
        if (result := values.read_tensor(function, args, kwargs)) is not None:
            return result
        operands = values.find_operands(args, kwargs)
        result = _call_with_overrides(function, *values.substitute_sizes(function, args, kwargs))
        if operands is not None:
            values.record_call(function, args, kwargs, operands, result)
        return result

    def _read_list(self, tensor: Tensor) -> Any:
        """Replaces `FakeTensor.tolist`, which bypasses `__torch_function__`."""
        result = self._values and self._values.read_tensor(Tensor.tolist, [tensor], {})
        return _FAKE_TOLIST(tensor) if result is None else result

    def _start_forward(self, module: torch.nn.Module, args: Any) -> None:
        if self._values is None:
            values = KnownValues()
            for name, tensor in get_weights(module).items():
                if name in self._constants:
                    values.add_constant(tensor, self._constants[name])
            self._values = values

    def _finish_forward(self, *_: Any) -> None:
        self._values = None

    def capture(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
    ) -> ExportedProgram:
        """Trace `module`, and again after each trace that finds a file that converts a size."""
        while True:
            namespace_count = len(self._namespaces)
            try:
                program = self._trace_once(module, args, kwargs, dynamic_shapes)
            except Exception:
                if len(self._namespaces) == namespace_count:
                    raise
            else:
                if len(self._namespaces) == namespace_count:
                    return program

    def _trace_once(
        self, module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
    ) -> ExportedProgram:
        self.guards = []
        with (
            use_evaluation_mode(module),
            override_globals(self._namespaces),
            override_number_methods(self._namespaces),
            mock.patch.object(FakeTensor, "tolist", lambda tensor: self._read_list(tensor)),
            self,
            redirect_stderr(io.StringIO()),  # PyTorch prints the graph at a data-dependent branch.
        ):
            module.register_forward_pre_hook(self._start_forward, prepend=True)
            module.register_forward_hook(self._finish_forward, always_call=True)
            return torch.export.export(
                module, args, dict(kwargs), dynamic_shapes=dynamic_shapes, strict=False
            )


def get_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` under each of their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def find_constant_weights(module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """Call `module`, and return by name the weights that the call neither replaces nor modifies."""
    originals = get_weights(module)
    with use_evaluation_mode(module):
        copies = get_weights(module)
        versions = {name: tensor._version for name, tensor in copies.items()}
        module(*args, **kwargs)
        current = get_weights(module)

    def is_unchanged(name: str) -> bool:
        tensor = copies[name]
        # A write to a buffer through `.data` does not change its version.
        is_equal = tensor is originals[name] or (
            tensor.layout == torch.strided and tensor.equal(originals[name])
        )
        return is_equal and tensor._version == versions[name] and current.get(name) is tensor

    return {name: tensor.detach() for name, tensor in originals.items() if is_unchanged(name)}


@contextmanager
def use_evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Set `module` to evaluation mode, and afterwards undo every change to it, such as a cache."""
    states = [(submodule, dict(vars(submodule))) for submodule in module.modules()]
    clones = {id(buffer): buffer.detach().clone() for buffer in module.buffers()}
    try:
        for submodule, state in states:
            vars(submodule).update(
                {k: copy.copy(v) for k, v in state.items() if isinstance(v, dict | list)}
            )
            submodule._buffers.update({k: clones.get(id(v)) for k, v in submodule._buffers.items()})
            submodule.training = False
        yield
    finally:
        for submodule, state in states:
            vars(submodule).clear()
            vars(submodule).update(state)


def _remove_batch_axis(x: Tensor, level: int, batch_size: Any, axis: int) -> Tensor:
    """PyTorch's tracing loses the result of a vmap whose `out_dims` is not 0."""
    result = predispatch._remove_batch_dim(x, level, batch_size, 0)
    return result.movedim(0, axis) if axis else result


@contextmanager
def use_tracing_settings() -> Iterator[None]:
    """Trace as PyTorch's ONNX exporter does: an extent of 1 or an RNN's length may be dynamic."""
    operator_types = *Verifier().allowed_op_types(), FunctionType  # It omits torch._sym_log2.
    with (
        mock.patch.object(Verifier, "allowed_op_types", lambda _: operator_types),
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
        mock.patch("torch._functorch.vmap._remove_batch_dim", _remove_batch_axis),
        override_slice_shapes(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield
