"""Selects the optimization profile of a loaded engine that suits given inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def _get_extents(array: Any, *, is_shape_tensor: bool) -> list[int]:
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return list(interface["shape"])
    return list(np.ravel(array) if is_shape_tensor else np.shape(array))


def _measure_distance(engine: Any, index: int, inputs: Mapping[str, Any]) -> float | None:
    """Return how far `inputs` are from the optimum of profile `index`, or None if outside it."""
    distance = 0.0
    for name, array in inputs.items():
        is_shape_tensor = engine.is_shape_inference_io(name)
        if is_shape_tensor:
            bounds = engine.get_tensor_profile_values(index, name)
        elif -1 in tuple(engine.get_tensor_shape(name)):
            bounds = engine.get_tensor_profile_shape(name, index)
        else:
            continue
        extents = _get_extents(array, is_shape_tensor=is_shape_tensor)
        if len(extents) != len(bounds[0]):
            return None
        for extent, minimum, optimum, maximum in zip(extents, *map(tuple, bounds), strict=True):
            if not minimum <= extent <= maximum:
                return None
            distance += abs(extent - optimum) / max(abs(extent), abs(optimum), 1)
    return distance


def select_profile(engine: Any, inputs: Mapping[str, Any]) -> int | None:
    """Among the profiles that contain `inputs`, return the one with the nearest optimum."""
    indices = range(engine.num_optimization_profiles)
    distances = ((_measure_distance(engine, index, inputs), index) for index in indices)
    candidates = [(distance, index) for distance, index in distances if distance is not None]
    return min(candidates)[1] if candidates else None
