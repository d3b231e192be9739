"""Tests numerically that each row of a batch gives the result that it gives alone."""

import numpy as np

from ...engine.batching.limit import make_batch_shapes
from ...graph.inputs import get_input_specs
from ...graph.io import Model
from ...graph.shape_inference.propagation import infer_shapes
from ...profiles import Profile
from ..inputs.generator import InputGenerator
from ..inputs.pcm import find_pcm_inputs
from ..metrics import Criterion, compare_arrays
from ..runners.model_runner import make_standalone_runner

_ROW_GAINS = 1, 2**-10
"""The quiet row shows a statistic over the batch, which the loud row dominates."""
_TOLERANCE = 1e-2
"""Runtimes round differently at each batch size, and a model may amplify that."""


def find_row_interference(model: Model, profile: Profile) -> str:
    """Return how a batched run of `model` differs from runs of single rows, or else ""."""
    inputs = get_input_specs(model.proto)
    generator = InputGenerator(inputs, 0, find_pcm_inputs(infer_shapes(model)))
    feeds = generator.generate_feeds(make_batch_shapes(profile, len(_ROW_GAINS)))
    for name in (spec.name for spec in inputs if generator.is_signal(spec)):
        feeds[name] = np.ascontiguousarray((feeds[name].T * _ROW_GAINS).T, feeds[name].dtype)
    runner = make_standalone_runner(model)
    batched = runner.run(feeds)
    for row in range(len(_ROW_GAINS)):
        alone = runner.run({name: array[row : row + 1] for name, array in feeds.items()})
        if error := batched.error or alone.error:
            return f"the rows' independence cannot be tested on generated inputs ({error})"
        for name, expected in alone.outputs.items():
            actual = batched.outputs[name][row : row + 1]
            if compare_arrays(expected, actual, Criterion(_TOLERANCE)).problem:
                return f"the output '{name}' of a row differs between a batch and a run alone"
    return ""
