"""Triton's configuration: what is written, and how an edited one is updated."""

from dataclasses import replace

import pytest

from fftconvert.engine.triton import TritonModel, format_triton_config, is_unedited
from fftconvert.engine.triton_update import update_triton_config

from ..plugins.stored import FIXTURES_0_2
from .triton_schema import parse_config


def make_tensor(name, shape, is_input=True, dtype="FLOAT"):
    return dict(name=name, is_input=is_input, dtype=dtype, shape=shape, is_shape_tensor=False)


MODEL = TritonModel(
    [
        make_tensor("x", [-1, 200]),
        make_tensor("lengths", [-1], dtype="INT64"),
        make_tensor("y", [-1, -1, 33], is_input=False),
    ],
    max_batch_size=8,
)
LONGER = replace(MODEL, tensors=[make_tensor("x", [-1, 999]), *MODEL.tensors[1:]])
CONFIG = format_triton_config(MODEL)


def test_a_batched_config_omits_the_batch_axis():
    config = parse_config(CONFIG)
    assert config.max_batch_size == 8 and config.HasField("dynamic_batching")
    assert [list(x.dims) for x in (*config.input, *config.output)] == [[200], [1], [-1, 33]]
    assert [x.HasField("reshape") for x in config.input] == [False, True]


def test_an_unbatched_config_has_every_axis_and_every_profile():
    config = parse_config(format_triton_config(replace(MODEL, max_batch_size=0, profile_count=2)))
    assert [list(x.dims) for x in config.input] == [[-1, 200], [-1]]
    assert not config.HasField("dynamic_batching")
    assert list(config.instance_group[0].profile) == ["0", "1"]


def test_tensor_names_stay_text():
    model = TritonModel([make_tensor(name := 'a"\n}é #\\', [1], dtype="HALF")])
    text = format_triton_config(model)
    assert parse_config(text).input[0].name == name
    assert is_unedited(text) and not is_unedited(text + "#")
    assert update_triton_config(text + "#", model) == (text + "#", 0)


def test_an_update_keeps_settings_and_comments_in_any_syntax():
    edited = """# Mine: input { }
max_batch_size: 4;
input: [{ name: 'x', data_type: TYPE_FP32, dims: 200, allow_ragged_batch: false },
        < name: "removed" data_type: TYPE_FP32 dims: [1] >]
instance_group [{count: 2}]  # Two instances.
output { name: "y" data_type: TYPE_FP16 dims: [3] label_filename: "a}" "b.txt" }
parameters { key: "input" value { string_value: "output {" } }"""
    text, max_batch_size = update_triton_config(edited, replace(LONGER, profile_count=2))
    config = parse_config(text)
    expected = parse_config(format_triton_config(LONGER))
    expected.output[0].label_filename = "a}b.txt"
    assert (list(config.input), list(config.output)) == (
        list(expected.input),
        list(expected.output),
    )
    assert config.max_batch_size == max_batch_size == 4
    assert [(group.count, list(group.profile)) for group in config.instance_group] == [
        (2, ["0", "1"])
    ]
    assert config.parameters["input"].string_value == "output {"
    assert "# Mine: input { }" in text and "# Two instances." in text
    assert update_triton_config(text, replace(LONGER, profile_count=2))[0] == text


@pytest.mark.parametrize(("limit", "dims"), [(2, [999]), (0, [-1, 999])])
def test_an_update_lowers_the_batch_size_to_the_engines(limit, dims):
    text, _ = update_triton_config(CONFIG + "# Edited.", replace(LONGER, max_batch_size=limit))
    config = parse_config(text)
    assert (config.max_batch_size, list(config.input[0].dims)) == (limit, dims)
    assert config.HasField("dynamic_batching") == bool(limit)


def test_an_edited_config_of_version_0_2_stays_unbatched():
    edited = (FIXTURES_0_2 / "package/config.pbtxt").read_text() + "instance_group { count: 2 }\n"
    config = parse_config(update_triton_config(edited, MODEL)[0])
    assert (config.max_batch_size, config.instance_group[0].count) == (0, 2)
    assert [list(x.dims) for x in config.input] == [[-1, 200], [-1]]


@pytest.mark.parametrize(
    ("old", "new", "limit", "message"),
    [
        ("batching { }", "batching { preferred_batch_size: [2, 8] }", 4, "preferred_batch_size"),
        ("batching { }", "batching { max_queue_delay_microseconds: 9 }", 0, "cannot be batched"),
        ("platform", 'instance_group { profile: "1" } platform', 8, "profile 1"),
        ("platform", 'sequence_batching { state { input_name: "h" } } platform', 8, "states"),
        ("batching { }", "batching {", 8, "ends inside"),
        ("platform:", "platform =", 8, "line 2"),
    ],
)
def test_a_contradicting_setting_is_refused(old, new, limit, message):
    with pytest.raises(ValueError, match=message):
        update_triton_config(CONFIG.replace(old, new), replace(MODEL, max_batch_size=limit))
