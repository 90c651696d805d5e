"""Decides what is uploaded: the files that an output's marker lists, if they are whole and of the result."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ..data import InputError, Json, brief
from .cards import CARD, name_base, written_card

_MARKER = ".upcast"


@dataclass
class Contents:
    folder: Path
    is_merge: bool
    title: str  # "the adapter of step 8"
    files: dict[str, Path | bytes]  # by their names in the repository
    notes: list[str]  # for the user
    marker: bytes

    def require_unchanged(self) -> None:
        if (self.folder / _MARKER).read_bytes() != self.marker:
            raise OSError(
                f"{self.folder} was replaced during the upload, so nothing was committed. Push again"
            )


def _ask_program(target: str, settings: list[str], merged: bool) -> Json:
    """See src/run/upload.cpp. If it refuses, it has said why."""
    for word in settings:
        if "=" not in word:
            raise InputError(
                f"{brief(word)} follows REPO_ID, but is neither an option nor a setting (key=value)"
            )
    command = [os.environ["UPCAST_PROGRAM"], "--describe-upload", "merge" if merged else "adapter", target]
    asked = subprocess.run([*command, *settings], stdout=subprocess.PIPE, check=False)
    if asked.returncode != 0:
        sys.exit(max(asked.returncode, 1))
    facts: Json = json.loads(asked.stdout)
    return facts


def _remedy(facts: Json) -> str:
    run = shlex.quote(facts["run"] or "RUN_DIR")
    if not facts["is_merge"]:
        return f"`upcast export {run}` writes the result"
    return (
        f"`upcast merge {run}{' merge.overwrite=true' if facts['files'] is None else ''}` writes the result"
    )


def _damage(path: Path) -> str:
    """Why a file that has changed cannot be uploaded, or nothing: people do edit a stop token."""
    if not path.is_file():
        return "is missing"
    if path.suffix not in (".json", ".jinja"):
        return "has changed"
    try:
        text = path.read_text(encoding="utf-8")
        is_whole = isinstance(json.loads(text), dict) if path.suffix == ".json" else bool(text)
    except ValueError as error:
        return f"would not load ({error})"
    return "" if is_whole else "would not load"


def read_contents(
    target: str, settings: list[str], merged: bool, allow_stale: bool, base_model: str | None
) -> Contents:
    facts = _ask_program(target, settings, merged)
    folder = Path(facts["folder"])
    if facts["is_stale"] and not allow_stale:
        raise InputError(
            f"{folder} holds {facts['holds']}. {_remedy(facts)}, and --allow-stale uploads this one"
        )
    if facts["files"] is None:
        raise InputError(
            f"{folder} is of an earlier release, or a download, and does not list its files. So they cannot "
            f"be told from private ones. {_remedy(facts)} again"
        )

    listed: dict[str, bool] = {name: same for name, same in facts["files"].items() if name != CARD}
    if strays := [name for name in listed if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(f"{folder / _MARKER} lists {brief(strays[0])}, which is not in that folder")
    edited = [name for name, same in listed.items() if not same]
    if damage := [f"{name} {how}" for name in edited if (how := _damage(folder / name))]:
        raise InputError(f"{folder} is not whole: {'; '.join(damage)}. {_remedy(facts)}")
    notes = [f"{folder} holds {facts['holds']}"]
    if facts["is_unfinished"]:
        notes.append("The run has not finished")
    if edited:
        notes.append(f"Uploaded with your edits: {', '.join(edited)}")
    known = {_MARKER, CARD, *(Path(name).parts[0] for name in listed)}
    if others := sorted(path.name for path in folder.iterdir() if path.name not in known):
        notes.append(f"Left out, since Upcast did not write them: {', '.join(others)}")

    files: dict[str, Path | bytes] = {name: folder / name for name in listed}
    try:
        own = (folder / CARD).read_text(encoding="utf-8-sig") if (folder / CARD).is_file() else None
    except UnicodeDecodeError as error:
        raise InputError(f"{folder / CARD} is not UTF-8, which the Hub needs. Save it as that") from error
    if own is not None and not facts["files"].get(CARD):
        notes.append(f"The card is your {CARD}")
    files[CARD] = (written_card(facts, base_model) if own is None else own).encode()
    if not facts["is_merge"]:
        notes += name_base(files, folder, base_model)

    kind = "merge" if facts["is_merge"] else "adapter"
    title = f"the {kind}" if facts["step"] is None else f"the {kind} of step {facts['step']}"
    return Contents(folder, facts["is_merge"], title, files, notes, (folder / _MARKER).read_bytes())
