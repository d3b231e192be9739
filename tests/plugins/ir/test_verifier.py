"""The verifier names each kind of malformed pipeline, and the printer does not expand a DAG."""

from dataclasses import replace

import numpy as np
import pytest

from fftconvert_plugins.errors import InvalidNodeError, VerificationError
from fftconvert_plugins.ir.expr import RESULT, apply_op, make_buffer, make_load
from fftconvert_plugins.ir.printer import format_expressions, format_pipeline
from fftconvert_plugins.ir.stages import Tensor
from fftconvert_plugins.ir.verifier import verify_pipeline
from fftconvert_plugins.ops import FftOp, FusedSpectral
from fftconvert_plugins.symbolic.integers import make_coordinate, to_int
from fftconvert_plugins.symbolic.node import TRUE, Expr, Op

from .. import cases

PIPELINE = FftOp(0, 1).lower([2])
(STAGE,) = PIPELINE.stages
(VALUE,) = STAGE.values


def replace_stage(**fields):
    return replace(PIPELINE, stages=(replace(STAGE, **fields),))


def replace_store(**fields):
    return replace_stage(stores=(replace(STAGE.stores[0], **fields),))


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (replace_stage(values=(VALUE, VALUE)), "takes 1 value"),
        (replace_stage(values=(RESULT[0],)), "out of scope"),
        (replace_stage(values=(Expr(Op.ADD, (VALUE, TRUE)),)), "takes operands of types"),
        (replace_stage(values=(make_load(make_buffer(1), to_int(0)),)), "out of scope"),
        (replace_stage(axes=(2,)), "rank 2"),
        (replace_stage(kind=3), "invalid parameters"),
        (replace_store(buffer=0), "no output"),
        (replace_store(offset=make_coordinate(1, 7)), "out of scope"),
        (replace_store(condition=VALUE), "not of type condition"),
        (replace(PIPELINE, outputs=(Tensor("int8", ()),)), "'int8' is unknown"),
    ],
)
def test_a_malformed_pipeline_is_rejected_and_does_not_load(pipeline, message):
    with pytest.raises(VerificationError, match=message):
        verify_pipeline(pipeline)
    with pytest.raises(InvalidNodeError, match="is damaged"):
        FusedSpectral.from_fields(FusedSpectral(**vars(pipeline)).to_fields())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("draw_case", cases.FUSED_GENERATORS)
def test_a_valid_pipeline_is_printed_with_all_its_stores(draw_case, seed):
    pipeline = verify_pipeline(draw_case(np.random.default_rng(seed)).op)
    store_count = sum(len(stage.stores) for stage in pipeline.stages)
    assert format_pipeline(pipeline).count("  store buffer") == store_count


def test_a_shared_value_is_printed_once():
    value = RESULT[0]
    for _ in range(100):
        value = apply_op(Op.ADD, value, value)
    lines = format_expressions([value]).splitlines()
    assert lines[:2] == ["  %0 = add(result0, result0)", "  %1 = add(%0, %0)"]
    assert len(lines) == 101 and len(repr(value)) < 100
