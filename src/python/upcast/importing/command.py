"""The command line of `upcast import`."""

from __future__ import annotations

import argparse
import hashlib
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import yaml

from ..data import InputError, Json, brief, printable
from . import axolotl, checks, llama_factory, llama_factory_v1, trl
from .account import Account, Keys, Kind
from .reading import SECTIONS, TOOLS, read_map, recognise
from .writing import account_lines, config_text

BAD_INPUT = 2

_DESCRIPTION = """\
Translates a training config of Axolotl, LLaMA-Factory or TRL, in YAML or JSON. Upcast's config goes to
stdout. An account of every key goes to stderr, and into the config's comments."""
_EPILOGUE = """\
A word key=value sets one of Upcast's keys, such as train.epochs=2, or else one of the file's own, such as
dataset_dir=data. A file of TRL's does not name its trainer: objective.type=dpo and the like do.

Example:
  upcast import qlora.yml --gpus 4 > job.yaml

The status is 2 if nothing can be imported, or if the config that is printed cannot train as it is."""
# Each of these takes the other's place.
_RIVALS = [
    ("train.global_batch_size", "train.global_batch_tokens"),
    ("train.eval_every", "train.eval_strategy"),
    ("checkpoint.every_steps", "checkpoint.save_strategy"),
]


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "upcast import",
        description=_DESCRIPTION,
        epilog=_EPILOGUE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="the config to translate")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="settings to change")
    parser.add_argument(
        "--from", dest="tool", choices=TOOLS, type=str.lower, help="whose it is, if that is unclear"
    )
    parser.add_argument(
        "--gpus", metavar="N", type=int, help="the GPUs that it ran on, which multiply its batch"
    )
    parser.add_argument(
        "-o", "--output", metavar="NEW_FILE", type=Path, help="write there, never over a file"
    )
    arguments = parser.parse_intermixed_args(words)
    if arguments.gpus is not None and arguments.gpus < 1:
        parser.error(f"--gpus must be 1 or more; found {arguments.gpus}")
    return arguments


def _split_overrides(words: list[str]) -> tuple[Json, Json, list[str]]:
    """The values of the file's own keys, those of ours, and the words that gave the latter."""
    theirs, ours, our_words = {}, {}, []
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{brief(word)} is not key=value, and only one file can be imported at a time.")
        try:
            value = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError, RecursionError):
            value = text
        if key in ("output", "cache_dir") or "." in key or key == "sweep":
            if key.partition(".")[0] not in SECTIONS:
                raise InputError(f"{brief(key)} is not a key of Upcast's. `upcast config --help` lists them.")
            ours[key] = value
            our_words.append(word)
        else:
            theirs[key] = value
    return theirs, ours, our_words


def translate(file: Path, tool: str | None, gpus: int | None, words: list[str]) -> tuple[Account, str]:
    """The result is not yet checked. The text is the tool's name."""
    theirs, ours, our_words = _split_overrides(words)
    account = Account(file, gpus, ours)
    values = read_map(file, account)
    tool = tool or recognise(values, file)
    keys = Keys(values | theirs, account)
    if tool == "axolotl":
        axolotl.translate(keys)
    elif tool == "trl":
        trl.translate(keys)
    elif llama_factory_v1.is_v1(values):
        llama_factory_v1.translate(keys)
    else:
        llama_factory.translate(keys)
    if key := min(theirs.keys() & account.unknown, default=None):
        raise InputError(
            f"{brief(key)} is not a key of {TOOLS[tool]}'s, and Upcast's own are dotted, as in train.epochs."
        )
    if ours:
        _override(account, our_words)
    return account, TOOLS[tool]


def _override(account: Account, words: list[str]) -> None:
    settings, given = dict(account.settings), account.overrides
    for pair in _RIVALS:
        for key, rival in (pair, pair[::-1]):
            if given.get(key) not in (None, "steps"):
                settings.pop(rival, None)
    if "train.epochs" in given:
        settings.pop("train.max_steps", None)
    if given.get("adapter.type", settings.get("adapter.type")) != settings.get("adapter.type"):
        for key in [key for key in settings if key.startswith("adapter.")]:
            del settings[key]
    if "data.eval" in given and not given["data.eval"]:
        for key in ("train.eval_every", "train.eval_strategy", "train.early_stopping", "checkpoint.result"):
            settings.pop(key, None)
    if "model.path" in given:
        settings.pop("model.revision", None)
    if "data.chat_template" in given:
        account.template = None
    settings = checks.resolve_overrides(words, settings)
    replaced = given.keys() | (account.settings.keys() - settings.keys())
    account.settings = settings
    account.entries = [
        replace(entry, kind=Kind.UNNEEDED, text="the command line overrides it")
        if entry.setting in replaced
        else entry
        for entry in account.entries
        if entry.key or entry.setting not in replaced
    ]
    for key in given:
        account.say(Kind.TRANSLATED, key, "the command line")


def _place_template(account: Account, output: Path | None) -> dict[Path, str]:
    """Upcast reads a template from a file. It is named after its text, so that imports can share it."""
    if account.template is None:
        return {}
    contents = account.template.encode()
    folder = output.absolute().parent if output else Path.cwd()
    file = folder / f"chat-template-{hashlib.sha256(contents).hexdigest()[:8]}.jinja"
    account.settings["data.chat_template"] = str(file)
    account.say(Kind.YOURS, f"Keep {file}, into which the chat template was written")
    return {} if file.is_file() and file.read_bytes() == contents else {file: account.template}


def _write_new(files: dict[Path, str]) -> None:
    written = []
    try:
        for file, text in files.items():
            with file.open("x", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                written.append(file)
                stream.write(text)
    except OSError as error:
        for each in written:
            each.unlink()
        reason = (
            "it exists, and is never overwritten" if isinstance(error, FileExistsError) else error.strerror
        )
        raise InputError(f"Cannot write {file}: {reason}.") from error


def _import(arguments: argparse.Namespace) -> int:
    account, tool = translate(arguments.file, arguments.tool, arguments.gpus, arguments.overrides)
    files = _place_template(account, arguments.output)
    if checks.check_settings(account):
        checks.check_model(account)
    title = f"Imported from {arguments.file}, a config of {tool}'s."
    text = config_text(account, title)
    _write_new({arguments.output: text} | files if arguments.output else files)
    if not arguments.output:
        sys.stdout.write(text)
        sys.stdout.flush()
    # What matters most comes last, where a terminal leaves it in view.
    print(printable(title), *account_lines(account, list(Kind)[::-1]), sep="\n", file=sys.stderr)
    if any(entry.kind is Kind.OPEN for entry in account.entries):
        print(
            "error: the imported config cannot train as it is. Settle what is listed last, above.",
            file=sys.stderr,
        )
        return BAD_INPUT
    return 0


def main() -> None:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    sys.modules["torch"] = None  # type: ignore[assignment]  # `datasets` would spend seconds importing it
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        status = _import(_parse(sys.argv[1:]))
    except (InputError, OSError, UnicodeError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        status = BAD_INPUT
    sys.exit(status)
