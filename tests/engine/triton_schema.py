"""Triton's own protobuf schema for config.pbtxt."""

import os
import runpy
from functools import cache
from pathlib import Path

import pytest
from google.protobuf import text_format


@cache
def _load_config_class():
    """Loads the one generated module, since the client package needs grpcio."""
    directory = os.environ.get("FFTCONVERT_TRITONCLIENT") or pytest.skip(
        "FFTCONVERT_TRITONCLIENT is not set"
    )
    path = Path(directory, "tritonclient/grpc/model_config_pb2.py")
    return runpy.run_path(str(path))["ModelConfig"]


def parse_config(text):
    return text_format.Parse(text, _load_config_class()())
