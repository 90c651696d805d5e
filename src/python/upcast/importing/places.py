"""Finds what a config names: files, folders, and small files on the Hub."""

from __future__ import annotations

import glob
import os
import re
from functools import cache
from pathlib import Path

from .account import Account, Kind


def find(account: Account, name: str) -> Path | None:
    """Those tools read paths from their working directory, which is ours or else lies above the config."""
    name = os.path.expanduser(name)
    here = Path.cwd()
    for base in (here, *Path(os.path.abspath(account.file)).parents):
        path = base / name
        if os.path.exists(path) or next(glob.iglob(name, root_dir=base, recursive=True), None):
            if base != here:
                account.say(Kind.ASSUMED, f"Paths that are not found from {here} are read from {base}")
            return Path(os.path.abspath(path))
    return None


def local(account: Account, name: str) -> Path:
    """Absolute, so that the result can be saved in any folder."""
    if found := find(account, name):
        return found
    path = Path(os.path.abspath(os.path.expanduser(name)))
    account.say(Kind.ASSUMED, f"{path} does not exist, and will when the run starts")
    return path


def is_hub_id(account: Account, name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and find(account, name) is None


def folder_or_id(account: Account, name: str) -> str:
    return name if is_hub_id(account, name) else str(local(account, name))


@cache
def hub_file(repo: str, name: str, revision: str | None = None, repo_type: str = "model") -> Path | None:
    """From the Hub or its cache. None if it cannot be had, which the caller must say."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))
    except (OSError, httpx.HTTPError, errors.HFValidationError, errors.EntryNotFoundError):
        return None


def model_file(account: Account, name: str) -> Path | None:
    """A file of the model that the run will load."""
    settings = account.settings | account.overrides
    model = str(settings.get("model.path") or "")
    if os.path.isdir(model):
        return Path(model, name).absolute() if os.path.isfile(Path(model, name)) else None
    revision = settings.get("model.revision")
    return hub_file(model, name, str(revision) if revision else None) if is_hub_id(account, model) else None
