"""Updates an edited config.pbtxt for a new engine, and keeps the user's settings and comments."""

from collections.abc import Iterator
from typing import Any

from .textproto import Field, Message, parse_textproto
from .triton import TritonModel, format_profile_field, format_tensor, format_triton_config

type _Edit = tuple[int, int, str]
"""The start and the end of a range of the text, and its replacement."""

_ROLES = "input", "output"
_ENGINE_FIELDS = "name", "data_type", "dims", "reshape", "is_shape_tensor"
"""The fields of a tensor that follow from the engine."""


def _select_content(message: Message, *names: str) -> dict[str, list[Any]]:
    """Return the fields `names`, by default all, in a form that ignores how they are written."""
    return {
        name: [*message.get_scalars(name), *map(_select_content, message.get_messages(name))]
        for name in names or {field.name for field in message.fields}
    }


def _index_tensors(config: Message) -> dict[tuple[str, ...], Message]:
    return {
        (role, *tensor.get_scalars("name")): tensor
        for role in _ROLES
        for tensor in config.get_messages(role)
    }


def _replace_fields(text: str, fields: list[Field], replacement: str) -> Iterator[_Edit]:
    """Put `replacement` at the first of `fields`, or at the end if there is none."""
    if not fields:
        yield len(text), len(text), f"{replacement}\n" * bool(replacement)
    for index, field in enumerate(fields):
        if index == 0 and replacement:
            yield field.start, field.end, replacement
        else:
            yield field.start, field.end + text.startswith("\n", field.end), ""


def _update_tensors(
    text: str, config: Message, model: TritonModel, *, is_batched: bool
) -> Iterator[_Edit]:
    old_tensors = _index_tensors(config)
    fields = []
    for tensor in model.tensors:
        old = old_tensors.get((_ROLES[not tensor["is_input"]], tensor["name"]), Message([], 0))
        settings = [text[x.start : x.end] for x in old.fields if x.name not in _ENGINE_FIELDS]
        fields.append(format_tensor(tensor, is_batched=is_batched, settings=settings))
    replacement = "\n".join(fields)
    old_content, new_content = (
        {key: _select_content(tensor, *_ENGINE_FIELDS) for key, tensor in tensors.items()}
        for tensors in (old_tensors, _index_tensors(parse_textproto(replacement)))
    )
    if old_content != new_content:
        yield from _replace_fields(text, config.get_fields(*_ROLES), replacement)


def _update_batching(text: str, config: Message, max_batch_size: int) -> Iterator[_Edit]:
    """Lower the batch size of `config` to `max_batch_size`."""
    replacement = f"max_batch_size: {max_batch_size}"
    yield from _replace_fields(text, config.get_fields("max_batch_size"), replacement)
    for batcher in config.get_messages("dynamic_batching"):
        if batcher.fields and not max_batch_size:
            raise ValueError(
                "it has settings in dynamic_batching, but this model cannot be batched"
            )
        if any(int(size) > max_batch_size for size in batcher.get_scalars("preferred_batch_size")):
            raise ValueError(f"its preferred_batch_size exceeds the new limit of {max_batch_size}")
    if not max_batch_size:
        yield from _replace_fields(text, config.get_fields("dynamic_batching"), "")


def _update_profiles(text: str, config: Message, profile_count: int) -> Iterator[_Edit]:
    groups = config.get_messages("instance_group")
    field = format_profile_field(profile_count)
    for group in groups:
        indices = group.get_scalars("profile")
        if unknown := set(indices).difference(map(str, range(profile_count))):
            raise ValueError(
                f"its instance_group has profile {min(unknown)}, which the engine lacks"
            )
        if profile_count > 1 and not indices:
            yield group.start, group.start, f" {field} "
    if profile_count > 1 and not groups:
        yield from _replace_fields(text, [], f"instance_group {{ {field} }}")


def _list_states(config: Message) -> list[dict[str, list[Any]]]:
    return [
        _select_content(state, "input_name", "output_name", "data_type", "dims")
        for batcher in config.get_messages("sequence_batching")
        for state in batcher.get_messages("state")
    ]


def update_triton_config(text: str, model: TritonModel) -> tuple[str, int]:
    """Return `text` with the tensors of `model`, and its `max_batch_size`, which is never raised.

    Raises ValueError if `text` is malformed, or has a setting that contradicts `model`.
    """
    original = text
    text += "" if text.endswith("\n") else "\n"
    config = parse_textproto(text)
    old_size = int(next(reversed(config.get_scalars("max_batch_size")), 0))
    size = min(old_size, model.max_batch_size)
    if _list_states(config) != _list_states(parse_textproto(format_triton_config(model))) or (
        model.scheduler and bool(size) != bool(model.max_batch_size)
    ):
        raise ValueError("the states in its sequence_batching are not those of this model")
    edits = [
        *(_update_batching(text, config, size) if size < old_size else ()),
        *_update_tensors(text, config, model, is_batched=size > 0),
        *_update_profiles(text, config, model.profile_count),
    ]
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text if edits else original, size
