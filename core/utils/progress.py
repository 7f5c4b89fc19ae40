"""The callback type for progress reporting and cancellation."""

from collections.abc import Callable

# Called with the stage name and its completed fraction. The callback raises `Cancelled` to cancel.
Progress = Callable[[str, float], None]


class Cancelled(Exception):
    """The user cancelled the operation. No partial output remains."""


def ignore_progress(stage: str, fraction: float) -> None:
    """Discard a progress report. This is the default `Progress` callback."""
