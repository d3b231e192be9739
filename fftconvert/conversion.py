"""Converts a model in memory according to the user's options."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx

from .errors import ConversionError, FFTConvertError
from .graph.io import Model
from .graph.metadata import is_fp16, read_fp32_nodes, read_metadata
from .graph.plugin_nodes import list_plugin_types
from .messages import format_count
from .options import Precision, TargetName, TargetOptions, parse_choice, parse_keep_fp32
from .passes.pipeline import run_pipeline
from .profiles import Profile, select_shapes
from .results import Inspection


def _convert_to_fp16(model: Model, patterns: list[str]) -> list[str]:
    """Returns the notes for the report."""
    from .passes import mixed_precision  # Deferred: it imports onnxruntime.

    names = mixed_precision.match_node_names(model, patterns) if patterns else ()
    notes = [mixed_precision.convert_to_fp16(model, names)]
    if kept := read_fp32_nodes(model.proto):
        notes.append(f"kept {format_count(len(kept), 'node')} in fp32: {', '.join(kept)}")
    return notes


def is_converted(model: onnx.ModelProto) -> bool:
    return "target" in read_metadata(model) or bool(list_plugin_types(model))


def rewrite_in_place(model: Model, options: TargetOptions, profile: Profile) -> Inspection:
    """Convert `model`. An unsupported transform stays, and is listed in the result's refusals."""
    patterns = parse_keep_fp32(options)
    notes = _convert_to_fp16(model, patterns) if options.get("fp16") else []
    inspection = run_pipeline(
        model,
        parse_choice(TargetName, "target", options.get("target", TargetName.PLUGIN)),
        parse_choice(Precision, "precision", options.get("precision", Precision.ACCURATE)),
        lift_float32_bases=bool(options.get("lift_float32_bases")),
        min_shapes=select_shapes("min", model.proto, profile),
    )
    return replace(
        inspection, notes=notes + inspection.notes, fp32_nodes=read_fp32_nodes(model.proto)
    )


def convert_in_place(model: Model, options: TargetOptions, profile: Profile) -> Inspection:
    """Convert `model`, and raise ConversionError if it has an unsupported transform."""
    inspection = rewrite_in_place(model, options, profile)
    if fatal := next((refusal for refusal in inspection.refusals if refusal.fatal), None):
        with attach_inspection(inspection):
            raise ConversionError(fatal.reason)
    return inspection


def make_fp16_reference(original: Model, converted: Model) -> Model | None:
    """Return `original` after the --fp16 pass, or None if that pass did not produce `converted`."""
    if is_fp16(original.proto) or not is_fp16(converted.proto):
        return None
    from .passes.mixed_precision import convert_to_fp16

    convert_to_fp16(fp16_model := original.copy(), set(read_fp32_nodes(converted.proto)))
    return fp16_model


@contextmanager
def attach_inspection(inspection: Inspection) -> Iterator[None]:
    """Attach `inspection` to any FFTConvertError raised in the block, for the failure report."""
    try:
        yield
    except FFTConvertError as error:
        error.inspection = inspection
        raise
