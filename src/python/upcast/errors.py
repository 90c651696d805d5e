"""The program's exit statuses, as exceptions that carry its message."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .runs import Run


class UpcastError(Exception):
    """A command has failed. By itself, for want of memory, disk or a rank: status 1."""

    run: Run | None = None
    """From `train`, if the output holds a run."""


class InputError(UpcastError, ValueError):
    """A bad config, data file, model or checkpoint: status 2."""


class NumericalError(UpcastError, ArithmeticError):
    """A value that is not finite, or a run that diverged: status 3."""


class StoppedError(UpcastError):
    """A signal, a STOP file or train.time_limit stopped the command: status 75. The same call goes on."""


BY_STATUS: dict[int, type[UpcastError]] = {2: InputError, 3: NumericalError, 75: StoppedError}
