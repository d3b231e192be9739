"""Reads the files that fftconvert 0.1.0 (commit ef2ec17) and 0.2.0 (commit a1a3dd4) wrote."""

import json

import numpy as np
import onnx

from fftconvert_plugins.ops import OP_DEFINITIONS
from fftconvert_plugins.state import PluginState

from ..support import ROOT

FIXTURES_0_1 = ROOT / "tests/fixtures/v1"
FIXTURES_0_2 = ROOT / "tests/fixtures/0.2.0"
STORED_FIELDS = json.loads((FIXTURES_0_1 / "plugin_fields.json").read_text())


def read_stored_node(entry):
    """Returns the plugin's state, its inputs and its expected output."""
    fields = {name: np.array(values) for name, values in entry["fields"].items()}
    node = PluginState.from_fields(
        entry["plugin"], entry["namespace"], OP_DEFINITIONS[entry["plugin"]], fields
    )
    return node, [np.array(x, np.float32) for x in entry["inputs"]], np.array(entry["output"])


def read_stored_arrays(name):
    """Returns the inputs, by name, and the outputs that 0.2.0 computed for the model `name`."""
    arrays = np.load(FIXTURES_0_2 / f"{name}.npz")
    inputs = {key.removeprefix("in_"): arrays[key] for key in arrays if key.startswith("in_")}
    return inputs, [arrays[key] for key in arrays if key.startswith("out_")]


def read_packaged_program():
    (node,) = onnx.load(FIXTURES_0_2 / "package/model.onnx").graph.node
    return onnx.numpy_helper.to_array(onnx.helper.get_node_attr_value(node, "program")).tobytes()
