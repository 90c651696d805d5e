"""Has the program itself check the result: its settings, and whether the model is one that it trains."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..data import InputError, Json
from . import places
from .account import Account, Kind
from .writing import settings_text

_OTHER_FORMATS = re.compile(r"(?<![a-z])(gptq|awq|aqlm|gguf)(?![a-z])", re.IGNORECASE)
_UNMATCHED = re.compile(r"adapter\.(target_modules|modules_to_save): '(.*?)' matches nothing")


def _run(command: str, settings: Json, words: Sequence[str]) -> tuple[bool, str]:
    """Whether it passed, and its output or its complaint."""
    with tempfile.TemporaryDirectory(prefix="upcast-import-") as scratch:
        file = Path(scratch, "imported.yaml")
        file.write_text(settings_text(settings) or "{}", encoding="utf-8")
        done = subprocess.run(
            [os.environ["UPCAST_PROGRAM"], command, str(file), *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    if done.returncode == 0:
        return True, done.stdout
    complaint = re.sub(rf"{re.escape(str(file))}(:\d+)*: ", "", done.stderr.rpartition("error: ")[2])
    return False, " ".join(complaint.split()) or f"it ended with status {done.returncode}"


def resolve_overrides(words: Sequence[str], settings: Json) -> Json:
    """`settings` under those key=value words, whose values and paths the program reads as in any command."""
    if any(word.startswith("sweep") for word in words):
        raise InputError("Add a sweep to the imported config, or to the command that trains it.")
    passed, output = _run("config", settings, words)
    if not passed:
        raise InputError(f"With those overrides, the config fails its check: {output}")
    resolved = json.loads(output)
    settings = dict(settings)
    for word in words:
        key, _, value = word.partition("=")
        for name in resolved:
            if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}."):
                settings[name] = resolved[name]
        if not value:
            settings.pop(key, None)
    return {key: value for key, value in settings.items() if value is not None}


def check_settings(account: Account) -> bool:
    passed, output = _run("config", account.settings, [])
    if not passed:
        account.say(Kind.OPEN, f"It fails `upcast config`: {output}")
    return passed


def check_model(account: Account) -> None:
    """Needs only its config.json. Names of modules that it lacks are left out, as PEFT passes over them."""
    settings = account.settings
    name = str(settings.get("model.path", ""))
    if not (config := places.model_file(account, "config.json")):
        if found := _OTHER_FORMATS.search(Path(name).name):
            problem = f"By its name the model is in {found[0].upper()}, which Upcast does not read"
            account.say(Kind.OPEN, f"{problem}. Add model.path=THE_ORIGINAL model.storage=nf4")
        elif name:
            account.say(
                Kind.ASSUMED,
                "The model is one that Upcast supports, and has the adapter's modules. Its config.json "
                "cannot be read from here: `upcast plan` checks that where it can",
            )
        return
    while True:
        kept = ("adapter.", "objective.type")
        probe = {key: value for key, value in settings.items() if key.startswith(kept)}
        probe = {key: value for key, value in probe.items() if "init_" not in key and "loftq" not in key}
        roomy = ["--ranks", "1", "--gpu-memory", "1000000"]
        passed, output = _run("plan", probe | {"model.path": str(config.parent)}, roomy)
        if passed or not _leave_out(account, _UNMATCHED.findall(output)):
            break
    if not passed:
        account.say(Kind.OPEN, f"Upcast cannot train this model so: {output}")


def _leave_out(account: Account, unmatched: list[tuple[str, str]]) -> bool:
    """Whether that changed the settings. A list is never emptied of its targets."""
    changed = False
    for key, name in unmatched:
        setting = f"adapter.{key}"
        names = account.settings.get(setting)
        if setting in account.overrides or not isinstance(names, list) or name not in names:
            continue
        if len(names) > 1 or key == "modules_to_save":
            account.settings[setting] = [each for each in names if each != name]
            account.say(
                Kind.UNSUPPORTED,
                f"{setting} leaves out {name!r}, since the model has no such module. If it means routed "
                "experts, they stay frozen unless adapter.target_parameters names them",
            )
            changed = True
    return changed
