"""Lowers matches to nodes. A new target is a subclass of Target and an entry in `create_target`."""

from ...options import Precision, TargetName
from .fused import FusedTarget
from .native import NativeTarget
from .plugin import PluginTarget
from .target import Target


def create_target(name: TargetName, precision: Precision) -> Target:
    return {
        TargetName.PLUGIN: PluginTarget(),
        TargetName.FUSED: FusedTarget(),
        TargetName.NATIVE: NativeTarget(splits_operands=precision is Precision.ACCURATE),
    }[name]
