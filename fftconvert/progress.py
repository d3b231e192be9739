"""The callback through which long steps report their progress."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]
"""Takes the name of the activity, the completed steps and the total steps."""


def ignore_progress(activity: str, done: int, total: int) -> None:
    """The default callback, which does nothing."""
