"""`--profile INDEX`, which as in trtexec applies to the shape flags that follow it."""

from typing import Any, override

from typer import BadParameter
from typer.core import TyperCommand

from ..options import ProfileOptions

_SHAPE_KEYS = tuple(ProfileOptions.__annotations__)


def _group_shape_flags(order: list[str], values: dict[str, Any]) -> list[dict[str, str]]:
    """`order` names each flag as it occurs, and `values` has the list of each flag's values."""
    remaining = {name: iter(values[name] or ()) for name in ("profile", *_SHAPE_KEYS)}
    profiles: dict[int, dict[str, str]] = {}
    index = 0
    for name in (name for name in order if name in remaining):
        if name == "profile":
            profiles.setdefault(index := next(remaining[name]), {})
            continue
        flags = profiles.setdefault(index, {})
        flags[name] = ",".join(filter(None, [flags.get(name), next(remaining[name])]))
    for index in range(len(profiles)):
        if not profiles.get(index):
            raise BadParameter(
                f"profile {index} has no shape flags; count from 0, and write each profile's "
                "flags after its index",
                param_hint="--profile",
            )
    return [profiles[index] for index in range(len(profiles))]


class ProfileCommand(TyperCommand):
    """After a `--profile`, the parameter `profiles` takes the place of the shape parameters."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, order = self.make_parser(ctx).parse_args(args=list(args))
        remaining = super().parse_args(ctx, args)
        if ctx.params.get("profile") and not ctx.resilient_parsing:
            profiles = _group_shape_flags([str(flag.name) for flag in order], ctx.params)
            ctx.params |= dict.fromkeys(_SHAPE_KEYS)
            ctx.meta["profiles"] = profiles
        return remaining
