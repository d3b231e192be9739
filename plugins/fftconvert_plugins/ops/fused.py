"""FusedSpectral, the operator whose attributes store a pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self, override

import numpy as np

from ..errors import InvalidNodeError
from ..ir.interpreter import Array
from ..ir.serialization import deserialize_pipeline, serialize_pipeline
from ..ir.stages import Pipeline
from ..ir.verifier import verify_pipeline
from .base import OpDefinition, require


@dataclass(frozen=True)
class FusedSpectral(Pipeline, OpDefinition):
    NAME: ClassVar[str] = "FusedSpectral"
    FIELD_TYPES: ClassVar[dict[str, Any]] = {"graph": np.int8, "tables": np.float32}

    @property
    @override
    def input_count(self) -> int:
        return len(self.inputs)

    @override
    def to_fields(self) -> dict[str, Array]:
        text, tables = serialize_pipeline(self)
        return {"graph": np.frombuffer(text, np.int8)} | ({"tables": tables} if tables.size else {})

    @override
    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        require("graph" in fields, f"{cls.NAME} needs the attribute 'graph'")
        try:
            tables = np.asarray(fields.get("tables", ()), np.float32)
            return cls(
                **vars(
                    _parse_pipeline(
                        np.asarray(fields["graph"], np.int8).tobytes(), tables.tobytes()
                    )
                )
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"is damaged, or comes from a later fftconvert ({error!r:.160})"
            raise InvalidNodeError(f"{cls.NAME}'s 'graph' {reason}") from error

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> Self:
        expected = [len(tensor.shape) for tensor in self.inputs]
        require(
            list(ranks) == expected,
            f"this {self.NAME} takes inputs of ranks {expected}, not {list(ranks)}",
        )
        return self

    @override
    def infer_output_types(self, first_input_type: str) -> list[str]:
        return [tensor.dtype for tensor in self.outputs]


@lru_cache(maxsize=64)
def _parse_pipeline(text: bytes, tables: bytes) -> Pipeline:
    pipeline: Pipeline = deserialize_pipeline(text, np.frombuffer(tables, np.float32))
    return verify_pipeline(pipeline)
