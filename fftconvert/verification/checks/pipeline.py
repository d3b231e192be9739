"""Runs the four checks over all cases. A check that cannot run is skipped, with the reason."""

import tempfile
import zipfile
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ...engine.distribution import find_distribution, get_gpu_name
from ...engine.runner import Engine
from ...errors import ConversionError, MissingRequirement, UsageError
from ...graph.complex_constants import convert_complex_constants
from ...graph.functions import inline_spectral_functions
from ...graph.io import Model
from ...graph.plugin_nodes import list_plugin_types
from ...graph.protos import get_display_name
from ...processes import run_in_background
from ...profiles import merge_profiles
from ...progress import Progress
from ...results import Check, Stage, StageName, Status
from ..graph_diff.regions import GraphDiff
from ..inputs.scheduler import CaseScheduler
from ..runners.base import Values
from ..runners.model_pair import ModelPair
from .build import check_build
from .engine import EngineCheck, PartitionedCheck
from .fp16 import get_output_tolerances
from .graph import GraphCheck
from .interface import require_same_inputs
from .kernels import KernelsCheck
from .outcome import make_failed_stage, make_skipped_stage
from .request import Request
from .stream import check_stream, omit_state_shapes

type _GpuCheck = KernelsCheck | EngineCheck


def run_check(
    original: Model,
    converted: Model,
    request: Request,
    progress: Progress,
    fp16_original: Model | None,
) -> Check:
    """`fp16_original` is the mixed-precision copy of `original`, if that is what was converted."""
    require_same_inputs(original, converted, request.user_data.make_feeds())
    for model in (original, converted):
        inline_spectral_functions(model)
        convert_complex_constants(model)
    diff = GraphDiff(fp16_original or original, converted)
    pair = ModelPair(diff, recorded=(name for region in diff.regions for name in region.sources))
    scheduler = CaseScheduler(pair, request.profiles, request.user_data, request.seed)

    factory = _GpuCheckFactory(converted, pair, scheduler, request)
    kernels = factory.create_kernels_check()
    observer = kernels.observe_node if isinstance(kernels, KernelsCheck) else None
    graph = GraphCheck(original, converted, pair, request, observer, is_fp16=bool(fp16_original))
    with tempfile.TemporaryDirectory(prefix="fftconvert-") as directory:
        engine_path = Path(directory, "model.engine")
        build = partial(check_build, converted, scheduler.profiles, request, engine_path, progress)
        with run_in_background(build) as build_future:
            engine = factory.create_engine_check(build_future, engine_path)
            partitioned = factory.create_partitioned_check() if observer else None
            checks = [x for x in (kernels, partitioned, engine) if x and not isinstance(x, Stage)]
            case_names, failing_feeds = _run_cases(scheduler, graph, checks, progress)
            is_random = bool(diff.original.random_values)
            if not is_random and not any(x.log.first_failure for x in (graph, *checks)):
                engines = [check for check in checks if isinstance(check, EngineCheck)]
                case_names += check_stream(
                    original, converted, request, scheduler, graph.log, engines
                )
            build_stage = build_future.result()

    graph_stage = graph.build_stage(scheduler)
    kernels_stage, engine_stage = (
        check if isinstance(check, Stage) else check.log.build_stage(f", on {get_gpu_name()}")
        for check in (kernels, engine)
    )
    if partitioned:
        kernels_stage = partitioned.merge_into(kernels_stage)
    if graph.isolation.has_run:
        case_names.append("noise into each transform alone")
    return Check(
        [graph_stage, build_stage, kernels_stage, engine_stage],
        omit_state_shapes(case_names, request),
        omit_state_shapes(graph.collect_notes(scheduler, graph_stage), request),
        None if failing_feeds is None else _save_feeds(failing_feeds),
        _list_replaced_transforms(diff),
    )


def _list_replaced_transforms(diff: GraphDiff) -> list[str]:
    names = dict.fromkeys(name for region in diff.regions for name in region.transforms)
    nodes = map(diff.original.producers.__getitem__, names)
    return [f"{node.op_type} node '{get_display_name(node)}'" for node in nodes]


def _run_cases(
    scheduler: CaseScheduler, graph: GraphCheck, gpu_checks: list[_GpuCheck], progress: Progress
) -> tuple[list[str], Values | None]:
    """Stop at the first failure. Return the names of the cases run, and the feeds that failed."""
    logs = [graph.log, *(check.log for check in gpu_checks)]
    case_names = []
    for index, case in enumerate(scheduler):
        progress("Checking", min(index, len(scheduler) - 1), len(scheduler))
        case_names.append(name := case.case.name)
        outputs = graph.compare_case(case)
        if outputs is not None and scheduler.is_in_profile(case.case):
            for check in gpu_checks:
                if isinstance(check, EngineCheck):
                    check.compare_case(name, case.feeds, replace(case.reference, outputs=outputs))
        if any(log.first_failure for log in logs):
            return case_names, case.feeds
        # User inputs that show nothing are a mistake, which isolation must not conceal.
        if scheduler.has_user_case and not graph.log.has_informative_result:
            return case_names, None
        if case.has_new_shapes:
            graph.isolation.verify_reached_regions(case.reference)
        if any(log.first_failure for log in logs):
            return case_names, None
    graph.isolation.verify_remaining_regions(scheduler.get_fallback_shapes())
    graph.isolation.probe_regions()
    return case_names, None


@dataclass(frozen=True)
class _GpuCheckFactory:
    """Creates each check that needs a GPU, or else the `Stage` that says why it cannot run."""

    converted: Model
    pair: ModelPair
    scheduler: CaseScheduler
    request: Request

    def _get_whole_model_skip_reason(self) -> str:
        if not self.scheduler.can_run_whole_model:
            return "it needs --inputs"
        return "the original draws random numbers" if self.pair.diff.original.random_values else ""

    def create_kernels_check(self) -> KernelsCheck | Stage:
        name = StageName.KERNELS
        if name in self.request.skipped_stages:
            return make_skipped_stage(name, "as asked")
        if not list_plugin_types(self.converted.proto):
            return make_skipped_stage(name, "the model has no plugin node")
        try:
            get_gpu_name()
        except MissingRequirement as error:
            return make_skipped_stage(name, error)
        return KernelsCheck(
            self.pair.diff.converted, self.request, merge_profiles(self.scheduler.profiles)
        )

    def create_partitioned_check(self) -> PartitionedCheck | None:
        try:
            if find_distribution().supports_plugins:
                return None
        except MissingRequirement:
            return None
        from ...engine.partitioned_runner import PartitionedRunner, find_partitioning_error

        load_engine = partial(PartitionedRunner, self.converted, *self.scheduler.profiles)
        tolerances = get_output_tolerances(self.converted, self.request.tolerances)
        check = PartitionedCheck(load_engine, self.pair, tolerances)
        check.skip_reason = (
            find_partitioning_error(self.converted) or self._get_whole_model_skip_reason()
        )
        return check

    def create_engine_check(self, build: Future[Stage], engine_path: Path) -> EngineCheck | Stage:
        request = self.request
        reason = "as asked"
        try:
            if StageName.ENGINE not in request.skipped_stages:
                get_gpu_name()
                reason = self._get_whole_model_skip_reason()
            if not (reason or request.engine or build.result().status is Status.PASSED):
                reason = "no engine was built"
            if not reason:
                engine = Engine(request.engine or engine_path)
                tolerances = get_output_tolerances(self.converted, request.tolerances)
                return EngineCheck(lambda: engine, self.pair, tolerances)
        except MissingRequirement as error:
            reason = str(error).rstrip(".")
        except ConversionError as error:
            return make_failed_stage(StageName.ENGINE, error)
        if request.engine_mismatch:
            raise UsageError(f"{request.engine_mismatch}, and is not run here: {reason}.")
        return make_skipped_stage(StageName.ENGINE, reason)


def _save_feeds(feeds: Values) -> str:
    """Write an .npz and return its path. `numpy.savez` rejects an input named "file"."""
    with (
        tempfile.NamedTemporaryFile(
            prefix="fftconvert-failing-", suffix=".npz", delete=False
        ) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in feeds.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return file.name
