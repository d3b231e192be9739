"""The command lines that rebuild, run and serve a package."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..profiles import PROFILE_SELECTORS, Profile, format_shapes


def _format_shape_flag(flag: str, profile: Profile, selector: str) -> list[str]:
    # trtexec needs extra quotes around a name that contains a colon.
    shapes = {f"'{name}'" if ":" in name else name: profile[name][selector] for name in profile}
    return [f"--{flag}={format_shapes(shapes)}"] if profile else []


def format_commands(
    model: Path, plan: Path, library: Path | None, profiles: Sequence[Profile]
) -> dict[str, str]:
    """`profiles` must have only dynamic inputs, since trtexec refuses a shape for any other."""
    directory = model.parent.resolve()
    plugin_flags = [f"--staticPlugins={directory / library.name}"] if library else []
    rebuild = ["trtexec", f"--onnx={model}", f"--saveEngine={plan}", "--stronglyTyped"]
    rebuild += plugin_flags
    for index, profile in enumerate(profiles):
        rebuild += [f"--profile={index}"] * (len(profiles) > 1)
        for selector in PROFILE_SELECTORS:
            rebuild += _format_shape_flag(f"{selector}Shapes", profile, selector)
    run = ["trtexec", f"--loadEngine={plan}", *plugin_flags]
    run += _format_shape_flag("shapes", profiles[0], "opt")
    serve = ["tritonserver", f"--model-repository={directory.parent}"]
    serve += ["--model-control-mode=explicit", f"--load-model={directory.name}"]
    serve += [f"--backend-config=tensorrt,plugins={directory / library.name}"] if library else []
    commands = {"rebuild": rebuild, "trtexec": run, "triton": serve}
    return {name: shlex.join(arguments) for name, arguments in commands.items()}
