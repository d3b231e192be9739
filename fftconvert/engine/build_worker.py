"""Builds one engine. It runs in a worker process, because TensorRT aborts on some errors."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from types import ModuleType
from typing import Any, override

from fftconvert_plugins import prepare_tensorrt, register
from fftconvert_plugins.errors import PLUGIN_ERRORS

from ..files import wrap_os_errors
from ..processes import Message, SendEvent
from .distribution import import_tensorrt
from .library import take_library_error
from .logger import clean_message, make_error_logger


class _PluginFailures(logging.Handler):
    """Collects the exceptions of our Python plugins, which TensorRT only prints."""

    def __init__(self) -> None:
        super().__init__()
        self.exceptions: list[BaseException] = []
        logger = logging.getLogger("fftconvert_plugins.plugin")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.exceptions.append(record.exc_info[1])

    def raise_internal_error(self) -> None:
        """Raise the first exception that is not a plugin's own rejection of a node."""
        for exception in self.exceptions:
            if not isinstance(exception, PLUGIN_ERRORS):
                raise exception


def _make_progress_monitor(trt: ModuleType, send: SendEvent) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.step_counts: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, step_counts: int) -> None:
            self.step_counts[phase] = step_counts
            send(phase=phase, done=0, total=step_counts)

        def step_complete(self, phase: str, step: int) -> bool:
            send(phase=phase, done=step + 1, total=self.step_counts.get(phase, 0))
            return True

        def phase_finish(self, phase: str) -> None:
            self.step_counts.pop(phase, None)

    return Monitor()


def create_typed_network(trt: ModuleType, builder: Any) -> Any:
    """Return a strongly typed network. Only TensorRT 10 needs a flag for that."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def _add_profiles(
    builder: Any, network: Any, config: Any, profiles: list[dict[str, Any]]
) -> str | None:
    """Return the reason if `profiles` do not suit `network`."""
    inputs = map(network.get_input, range(network.num_inputs))
    dynamic = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    if len(profiles) > 1 and not dynamic:
        return "it has no dynamic input, so it takes only one profile"
    for shape_ranges in profiles if dynamic else ():
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            if (shape_range := shape_ranges.get(tensor.name)) is None:
                example = f"--shapes {tensor.name}:160"
                return f"the input '{tensor.name}' decides shapes; give its values, as in {example}"
            setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            setter(tensor.name, shape_range["min"], shape_range["opt"], shape_range["max"])
        config.add_optimization_profile(profile)
    return None


def enable_lean_runtime(trt: ModuleType, config: Any, parser: Any) -> None:
    """The lean runtime has none of TensorRT's own plugins, so the plan embeds those it uses."""
    config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    # An engine that embeds the lean runtime loads only if host code is allowed.
    config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)
    if libraries := parser.get_used_vc_plugin_libraries():
        config.plugins_to_serialize = libraries


def set_compute_capabilities(trt: ModuleType, config: Any, architectures: list[int]) -> None:
    """TensorRT-RTX leaves out 7.5 by default, and a request for it replaces all of its defaults."""
    if 75 not in architectures or not hasattr(config, "set_compute_capability"):
        return
    members = trt.ComputeCapability.__members__
    names = [name for name in members if name.startswith("SM")] if architectures[1:] else ["SM75"]
    config.num_compute_capabilities = len(names)
    for index, name in enumerate(names):
        config.set_compute_capability(members[name], index)


def _describe_tensors(network: Any, profile: dict[str, Any]) -> list[dict[str, Any]]:
    """Describe the engine's inputs and outputs. An axis that `profile` fixes is static."""
    inputs = list(map(network.get_input, range(network.num_inputs)))
    dynamic = {tensor.name: tensor for tensor in inputs if -1 in tuple(tensor.shape)}
    for tensor in dynamic.values():
        extent_ranges = zip(profile[tensor.name]["min"], profile[tensor.name]["max"], strict=True)
        tensor.shape = [minimum if minimum == maximum else -1 for minimum, maximum in extent_ranges]
    return [
        {
            "name": tensor.name,
            "is_input": tensor.is_network_input,
            "dtype": tensor.dtype.name,
            "shape": list(tensor.shape),
            "is_shape_tensor": tensor.is_shape_tensor and tensor.is_network_input,
            "is_dynamic": tensor.name in dynamic,
        }
        for tensor in (*inputs, *map(network.get_output, range(network.num_outputs)))
    ]


def run_build(request: Message, send: SendEvent) -> None:
    """Send progress events, and then either the engine's `tensors` or an `error`."""
    trt = import_tensorrt(request["module"])
    errors: list[str] = []
    failures = _PluginFailures()

    def send_error(description: str = "", **location: str) -> None:
        failures.raise_internal_error()
        reason = take_library_error() or description or next(iter(errors), "it gave no reason")
        if failures.exceptions:
            if node := re.search(r"Plugin node (.+?)configurePlugin", reason):
                location = {"node": node[1], "operator": "plugin"}
            reason = str(failures.exceptions[0])
        send(error=reason, **location)

    logger = make_error_logger(trt, errors)
    builder = trt.Builder(logger)
    prepare_tensorrt(trt)
    if library := request["library"]:
        if not trt.get_plugin_registry().load_library(library):
            return send_error(": ".join(["the plugin library does not load", *errors[:1]]))
    elif request["plugins"]:
        register(trt)
    network = create_typed_network(trt, builder)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(Path(request["model"]).read_bytes(), request["external_data_path"]):
        if not parser.num_errors:
            return send_error()
        first_error = parser.get_error(0)
        cause = clean_message(first_error.desc())
        return send_error(cause, node=first_error.node_name(), operator=first_error.node_operator())
    config = builder.create_builder_config()
    config.progress_monitor = monitor = _make_progress_monitor(trt, send)
    if profile_error := _add_profiles(builder, network, config, request["profiles"]):
        return send_error(profile_error)
    if request["lean"]:
        enable_lean_runtime(trt, config, parser)
    set_compute_capabilities(trt, config, request["architectures"])
    if timing_cache_path := request["timing_cache"]:
        cache = config.create_timing_cache(
            Path(timing_cache_path).read_bytes() if Path(timing_cache_path).exists() else b""
        )
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            config.set_timing_cache(cache := config.create_timing_cache(b""), ignore_mismatch=False)
    plan = builder.build_serialized_network(network, config)
    del monitor
    if plan is None:
        return send_error()
    # The bindings turn an exception in get_workspace_size into a workspace of 0 bytes.
    failures.raise_internal_error()
    with wrap_os_errors("write", Path(request["engine"])):
        Path(request["engine"]).write_bytes(memoryview(plan))
        if timing_cache_path:
            Path(timing_cache_path).write_bytes(memoryview(cache.serialize()))
    send(tensors=_describe_tensors(network, request["merged_profile"]))
