"""Times a model in onnxruntime on the CPU."""

import statistics
import timeit
from collections.abc import Mapping
from typing import Any

import onnxruntime

from ..graph.inputs import widen_feeds
from ..graph.io import Model
from ..results import Timing

_RUN_COUNT = 9
_FATAL_SEVERITY = 4


def time_on_cpu(name: str, model: Model, feeds: Mapping[str, Any]) -> Timing:
    """Return the median of several runs after a warm-up, or why onnxruntime refuses `model`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_SEVERITY
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.base_directory.absolute())
    )
    feeds = widen_feeds(model.proto, feeds)
    try:
        session = onnxruntime.InferenceSession(
            model.serialize_proto(), options, providers=["CPUExecutionProvider"]
        )
        feeds = {value.name: feeds[value.name] for value in session.get_inputs()}
        _, *seconds = timeit.repeat(
            lambda: session.run(None, feeds), number=1, repeat=1 + _RUN_COUNT
        )
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        return Timing(name, None, f"onnxruntime refuses it: {' '.join(str(error).split())[:300]}")
    return Timing(
        name, 1e6 * statistics.median(seconds), "onnxruntime on the CPU, as there is no GPU"
    )
