"""A reference run in onnxruntime, with the sensitivity of each element to rounding."""

from functools import partial

import numpy as np
from onnx import TensorProto, numpy_helper

from fftconvert.graph.io import load_model
from fftconvert.verification.operators import EXACT_OPERATORS
from fftconvert.verification.runners.executor import Executor, Hooks

NONFINITE_SUBSTITUTES = [np.nan, np.inf, -np.inf, 9.0, -9.0, 0.0]
"""What another algorithm may compute for a sum that has a nonfinite term."""
SUMMING_OPERATORS = {"DFT", "STFT", "MatMul", "Conv", "Col2Im", "ReduceSum", "ReduceMean"}
APPROXIMATED_OPERATORS = set(
    "Sigmoid Tanh Erf Gelu Mish Softplus Sin Cos Log Elu Selu HardSigmoid HardSwish".split()
)
FLOAT_EPSILON = 1e-6
CAST_EPSILONS = {TensorProto.FLOAT16: 2e-3, TensorProto.BFLOAT16: 2e-2}


@np.errstate(invalid="ignore")
def get_distance(first, second):
    """Return the absolute difference: 0 for equal nonfinite elements, infinity for unequal ones."""
    first = np.asarray(first, float)
    second = np.asarray(second, float)
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(is_same, 0, np.nan_to_num(abs(first - second), nan=np.inf, posinf=np.inf))


def get_finite_magnitude(array):
    return np.nan_to_num(abs(np.asarray(array, float)), posinf=0)


class Reference:
    """Runs a model as it is, and with the result of every node perturbed by a rounding error."""

    def __init__(self, model):
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self._executor = Executor(load_model(model), frozenset(self._producers))

    def _perturb_sum(self, node, data, value, trial, rng):
        """Which elements of a row are NaN, infinite or exactly 0 depends on the algorithm."""
        is_nonfinite = ~np.isfinite(value)
        peak = abs(value[~is_nonfinite]).max(initial=0)
        # If all terms cancel, `value` is itself a rounding error, relative to `data`.
        peak = max(peak, FLOAT_EPSILON * get_finite_magnitude(data).max())
        noise = FLOAT_EPSILON * peak * rng.standard_normal(value.shape)
        if node.op_type in ("DFT", "STFT"):
            axis = self._constants[node.input[2]].item() if node.op_type == "DFT" else 2
            is_nonfinite = is_nonfinite.any((axis, -1), keepdims=True)
        if trial < 2:
            value = np.where(abs(value) < abs(noise).max(), (0.0, -0.0)[trial], value)
            noise = -0.0
        if trial < len(NONFINITE_SUBSTITUTES):
            substitute = NONFINITE_SUBSTITUTES[trial]
        else:
            substitute = rng.choice(NONFINITE_SUBSTITUTES, value.shape)
        return np.where(is_nonfinite, substitute, value + noise).astype(value.dtype)

    def _perturb(self, node, data, value, trial, rng):
        """Return `value`, the result of `node` for the first operand `data`, rounded otherwise."""
        if node.op_type in ("ReduceMax", "ReduceMin") and np.isnan(data).any() and trial == 0:
            return value * np.nan  # onnxruntime's result depends on the position of the NaN.
        if node.op_type == "Mul" and trial == 1:  # A kernel may skip a bin that is known to be 0.
            value = np.where(np.signbit(data) & (data == 0), 0, value)
        if node.op_type in SUMMING_OPERATORS:
            return self._perturb_sum(node, data, value, trial, rng)
        magnitude = get_finite_magnitude(value) + 0.3 * (node.op_type in APPROXIMATED_OPERATORS)
        # Trial 0 flushes tiny sums to zero, which noise in their terms would prevent.
        epsilon = 0 if node.op_type in EXACT_OPERATORS or trial == 0 else FLOAT_EPSILON
        if node.op_type == "Cast":
            epsilon = CAST_EPSILONS.get(node.attribute[0].i, 0)
        if value.dtype == np.float16:  # Subnormal numbers have an absolute rounding error.
            magnitude = np.maximum(magnitude, np.finfo(np.float16).smallest_normal)
        noise = epsilon * rng.standard_normal(value.shape) * magnitude
        return np.where(noise == 0, value, value + noise).astype(value.dtype)

    @np.errstate(all="ignore")
    def run(self, feeds, trial=None):
        """Return every value by name. `trial` seeds the perturbation, and None disables it."""
        values = dict(feeds)

        def visit(rng, name, value):
            node = self._producers[name]
            if trial is not None and value.dtype.kind == "f":
                value = self._perturb(node, values.get(node.input[0], 1.0), value, trial, rng)
            values[name] = value
            return value

        self._executor.run(feeds, Hooks(None, partial(visit, np.random.default_rng(trial))))
        return values

    def iterate_deviations(self, feeds, expected, trial_count):
        """After each trial, yield the largest deviation so far of each value in `expected`."""
        deviations = {name: np.zeros(value.shape) for name, value in expected.items()}
        for trial in range(trial_count):
            values = self.run(feeds, trial)
            deviations = {
                name: np.maximum(deviations[name], get_distance(value, values[name]))
                for name, value in expected.items()
            }
            yield deviations
