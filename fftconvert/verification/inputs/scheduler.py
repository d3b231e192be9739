"""Schedules the cases on which the whole original runs, and computes their references."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...errors import ConversionError
from ...graph.dims import to_static_shape
from ...graph.inputs import filter_input_shapes, get_input_specs
from ...graph.protos import get_display_name
from ...graph.shape_inference.propagation import infer_shapes
from ...profiles import (
    Profile,
    complete_profile,
    contains_shapes,
    find_unprofiled_inputs,
    format_shapes,
    select_shapes,
)
from ..runners.base import RunResult, Values
from ..runners.model_pair import ModelPair
from . import sizes
from .boundaries import make_boundary_cases
from .generator import SIGNALS, Case, InputGenerator, Shapes
from .pcm import find_pcm_inputs
from .user_data import UserData


@dataclass(frozen=True)
class ReferenceCase:
    case: Case
    feeds: Values
    reference: RunResult
    has_new_shapes: bool


class CaseScheduler:
    """Completes `profiles` with shapes at which the original runs, if there are any."""

    def __init__(
        self, pair: ModelPair, profiles: list[Profile], user_data: UserData, seed: int
    ) -> None:
        self._pair = pair
        self._model = pair.diff.original.model.proto
        self._user_inputs = user_data.partial_inputs
        pcm_formats = find_pcm_inputs(pair.diff.original.scope)
        self._generator = InputGenerator(get_input_specs(self._model), seed, pcm_formats)
        self.profile = self._user_inputs.get_profile() | profiles[0]
        """The first profile, from which the others take the inputs that they lack."""
        self._additional_profiles = profiles[1:]
        self._guessed_inputs = find_unprofiled_inputs(self._model, self.profile)
        self._shape_errors: dict[str, str] = {}
        """For each set of shapes tried, why the original does not run at it, or else ""."""
        self._remaining_cases: list[Case] = []
        self.has_user_case = bool(user_data.case)
        self.notes: list[str] = []
        self._first = self._run_user_case(user_data.case) if user_data.case else self._find_first()
        self.can_run_whole_model = self._first is not None

    @property
    def profiles(self) -> list[Profile]:
        return [self.profile, *(self.profile | other for other in self._additional_profiles)]

    def _get_size_error(self, case: Case) -> str:
        shapes = filter_input_shapes(self._model, case.shapes)
        if any(math.prod(shape) > sizes.MAX_VALUE_SIZE for shape in shapes.values()):
            return "an input would have more than 2^28 elements"
        for index in (self._pair.diff.original, self._pair.diff.converted):
            for node in infer_shapes(index.model, shapes).graph.nodes:
                output_shapes = (
                    to_static_shape(value.info.shape or ()) or () for value in node.outputs
                )
                if max(map(math.prod, output_shapes), default=0) > sizes.MAX_VALUE_SIZE:
                    return (
                        f"node '{get_display_name(node.proto)}' would have more than 2^28 elements"
                    )
        return ""

    def _run_reference(self, case: Case) -> ReferenceCase | str:
        """Return a string with the reason if the original cannot run on `case`."""
        key = format_shapes(case.shapes)
        if is_new := key not in self._shape_errors:
            self._shape_errors[key] = self._get_size_error(case)
        if self._shape_errors[key]:
            return self._shape_errors[key]
        reference = self._pair.reference_runner.run(feeds := case.make_feeds())
        if not reference.error:
            return ReferenceCase(case, feeds, reference, is_new)
        if is_new:  # Otherwise another signal has run at these shapes, so they are not the cause.
            self._shape_errors[key] = str(reference.error)
        return str(reference.error)

    def _add_user_inputs(self, cases: Iterable[Case]) -> list[Case]:
        """Drop the cases that become identical."""
        merged = (self._user_inputs.override_case(case, self._generator) for case in cases)
        return list({case.name: case for case in merged}.values())

    def _find_usable(self, cases: Iterable[Case]) -> ReferenceCase | None:
        runs = map(self._run_reference, self._add_user_inputs(cases))
        return next((x for x in runs if not isinstance(x, str) and x.reference.is_usable), None)

    def _run_user_case(self, case: Case) -> ReferenceCase:
        if isinstance(result := self._run_reference(case), str):
            raise ConversionError(f"The original cannot run on {case.name}: {result}.")
        self.profile = complete_profile(self._model, self.profile, case.shapes)
        return result

    def _find_first(self) -> ReferenceCase | None:
        """Try noise at each shape of each guessed profile, until the original runs."""
        profiles = list(sizes.guess_profiles(self._model, self.profile))
        for profile in profiles:
            cases = sizes.make_profile_cases(self._generator, profile)
            if first := self._find_usable(cases[:: len(SIGNALS)]):
                self.profile = profile
                for other in self.profiles[1:]:
                    cases += sizes.make_profile_cases(self._generator, other)
                cases = self._add_user_inputs(cases)
                self._remaining_cases = [case for case in cases if case.name != first.case.name]
                return first
        self.profile = profiles[0] if profiles else self.profile
        reason = next(filter(None, self._shape_errors.values()), "its results are empty")
        if description := self._user_inputs.description:
            raise ConversionError(
                f"The original cannot run on {description} with generated inputs: {reason}."
            )
        self.notes.append(
            f"The original cannot run as a whole on generated inputs ({reason}), "
            "so each transform was checked alone; give real ones with --inputs."
        )
        return None

    def _run_resized_case(self) -> ReferenceCase | None:
        guessed = self._guessed_inputs
        cases = sizes.make_resized_cases(self._generator, self.profile, guessed)
        resized = self._find_usable(cases)
        text = format_shapes({x.name: self.profile[x.name]["opt"] for x in guessed})
        if resized:
            text += f" and {format_shapes({x.name: resized.case.shapes[x.name] for x in guessed})}"
        else:
            text += ", and found no second size at which the original runs"
        self.notes.append(f"No shapes were given, so the check picked {text}.")
        return resized

    def __len__(self) -> int:
        """An estimate for the progress display."""
        return len(self._remaining_cases) + 2

    def __iter__(self) -> Iterator[ReferenceCase]:
        """Iterate only once: each reference is large, and is released after its comparison."""
        yield from filter(None, [self._first])
        self._first = None
        if self.has_user_case or not self.can_run_whole_model:
            return
        for case in self._remaining_cases:
            if isinstance(result := self._run_reference(case), str):
                self.notes.append(
                    f"The original cannot run at {format_shapes(case.shapes)} ({result}), "
                    "so that went unchecked."
                )
            else:
                yield result
        for profile in self.profiles:
            prime = self._find_usable(sizes.make_prime_cases(self._generator, profile))
            if prime and prime.has_new_shapes:
                yield prime
        if self._guessed_inputs:
            yield from filter(None, [self._run_resized_case()])
        diff = self._pair.diff
        cases = (
            case
            for profile in self.profiles
            for case in make_boundary_cases(diff, self._generator, profile, self._guessed_inputs)
        )
        for case in self._add_user_inputs(cases):
            is_new = case.length is not None or format_shapes(case.shapes) not in self._shape_errors
            result = self._run_reference(case) if is_new else ""
            if not isinstance(result, str) and result.reference.is_usable:
                # The regions have already been isolated at other shapes.
                yield replace(result, has_new_shapes=False)

    def is_in_profile(self, case: Case) -> bool:
        """Return whether an engine that was built for `profiles` accepts `case`."""
        return self.has_user_case or any(contains_shapes(x, case.shapes) for x in self.profiles)

    def get_fallback_shapes(self) -> list[Shapes]:
        """Return input shapes for inferring those of a region that no case reached."""
        profiles = self.profile, *sizes.guess_profiles(self._model, {})
        return [select_shapes("opt", self._model, profile) for profile in profiles]
