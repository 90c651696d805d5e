"""`upcast.train`: chooses the run's folder, keeps the data that Python holds in it, and trains."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import program
from .displays import choose_display
from .errors import InputError, UpcastError
from .runs import Run
from .settings import Settings

_INPUTS = "inputs"  # src/config/config.cpp lets this folder move with its run
# These say only where a call ends, so the call without them goes on with the same run.
_NOT_IN_THE_NAME = ("output", "train.stop_after_steps", "train.time_limit")
_NAME_LENGTH = 10


def train(config: str | os.PathLike[str] | Mapping[str, Any], ranks: int = 1, **overrides: Any) -> Run:
    """Fine-tunes a model, or resumes if the output holds a checkpoint.

    `config` is a YAML file, a run's folder, or a dict with the same keys. `ranks` is the number of processes
    on this machine, usually one for each GPU. An override is a section, `train={"epochs": 2}`, or one key,
    `train__epochs=2` or `output="runs/mine"`. Data may be a list of records or a `datasets.Dataset`.

    A dict without `output` trains in runs/run-HASH, after its settings and its data. An interrupt stops the
    run with a checkpoint, and is then raised.
    """
    ranks = program.checked_ranks(ranks)
    if isinstance(config, Mapping):
        target, settings = [], Settings(config, overrides)
    elif isinstance(config, str | os.PathLike):
        target, settings = [str(Path(config).expanduser().absolute())], Settings({}, overrides)
    else:
        raise InputError(f"config must be a file, a run's folder or a dict; found {type(config).__name__}.")

    resolved = program.resolve(*target, settings=settings)
    in_use = json.dumps(resolved)
    settings.data = [records for records in settings.data if f'"{records.path}"' in in_use]
    is_named = bool(target) or settings.flat().get("output") is not None
    with contextlib.ExitStack() as undo:  # a call that is refused leaves no copy of the data
        try:
            output = _keep_data(settings, Path(resolved["output"]), is_named, undo)
        except OSError as error:
            raise UpcastError(f"Cannot keep the data in the run's folder: {error}") from error
        choose_display().line(f"The output is {output}")
        try:
            program.call("train", *target, settings=settings, ranks=ranks)
        except UpcastError as error:
            with contextlib.suppress(InputError):
                error.run = Run(output, ranks)
            raise
        undo.pop_all()
    return Run(output, ranks)


def _keep_data(settings: Settings, output: Path, is_named: bool, undo: contextlib.ExitStack) -> Path:
    """Puts the data in the run's folder, and returns that. An unnamed one is named once the data is known."""
    with contextlib.ExitStack() as stack:
        if settings.data:
            place = output / _INPUTS if is_named else output.parent
            _make_folder(place, undo)
            partial = stack.enter_context(tempfile.TemporaryDirectory(prefix=".partial-", dir=place))
            for records in settings.data:
                records.write(Path(partial))
        if not is_named:
            output = output.with_name(f"run-{settings.digest(_NOT_IN_THE_NAME)[:_NAME_LENGTH]}")
            settings.override("output", str(output))
        for records in settings.data:
            kept = output / _INPUTS / records.path.name
            _make_folder(kept.parent, undo)
            if not kept.exists():
                undo.callback(_remove_unless_recorded, kept, output)
            if not (kept.exists() and filecmp.cmp(records.path, kept, shallow=False)):
                shutil.move(records.path, kept)
            records.path = kept
    return output


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, undo)
        folder.mkdir(exist_ok=True)
        undo.callback(_remove_if_empty, folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_unless_recorded(file: Path, output: Path) -> None:
    configs = [*output.glob("config.yaml"), *output.glob("*/config.yaml")]
    if not any(file.name.encode() in config.read_bytes() for config in configs):
        file.unlink(missing_ok=True)
