"""The build check: TensorRT's parser and builder accept the converted model."""

from pathlib import Path

from fftconvert_plugins.ops import OP_DEFINITIONS

from ...engine.builder import BuildRejectedError, build_engine
from ...engine.record import format_summary
from ...errors import MissingRequirement
from ...graph.functions import SPECTRAL_OP_TYPES
from ...graph.io import Model
from ...graph.protos import GENERATED_PREFIX
from ...profiles import Profile
from ...progress import Progress
from ...results import Stage, StageName, Status
from .outcome import make_failed_stage, make_skipped_stage
from .request import Request


def is_unrelated_refusal(error: Exception) -> bool:
    """Return whether TensorRT refused a node that is neither a transform nor the converter's."""
    if not isinstance(error, BuildRejectedError) or error.node.startswith(GENERATED_PREFIX):
        return False
    return error.operator not in {"", "plugin", *SPECTRAL_OP_TYPES, *OP_DEFINITIONS}


def check_build(
    converted: Model,
    profiles: list[Profile],
    request: Request,
    engine_path: Path,
    progress: Progress,
) -> Stage:
    """Write the engine to `engine_path`, unless `request` has one."""
    name = StageName.BUILD
    if not request.build_record and (request.engine or name in request.skipped_stages):
        return make_skipped_stage(name, "an engine was given" if request.engine else "as asked")
    try:
        build = request.build_record or build_engine(converted, profiles, engine_path, progress)
    except MissingRequirement as error:
        return make_skipped_stage(name, error)
    except BuildRejectedError as error:
        if not is_unrelated_refusal(error):
            return make_failed_stage(name, error)
        detail = f"{error} That node is the model's own and no transform"
        if request.must_build:
            return make_failed_stage(name, f"{detail}; --skip build checks the rest")
        return make_skipped_stage(name, f"the model will not build. {detail}")
    return Stage(
        name, Status.PASSED, format_summary(build) + (", unchanged" if build.reused else "")
    )
