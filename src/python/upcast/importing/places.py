"""Finds what a config names: files, folders, and small files on the Hub."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..data import brief
from .account import Account, Kind


def find(account: Account, name: str) -> Path | None:
    """Those tools read paths from their working directory, which is ours or else lies above the config."""
    if "\0" in name:
        account.refuse(f"the path {brief(name)} holds a null character.")
    name = os.path.expanduser(name)
    here = Path.cwd()
    for base in (here, *Path(os.path.abspath(account.file)).parents):
        path = base / name
        may_match = base == here or not glob.has_magic(name.partition("/")[0])  # ** would search the disk
        if os.path.exists(path) or (
            may_match and next(glob.iglob(name, root_dir=base, recursive=True), None)
        ):
            if base != here:
                account.say(Kind.ASSUMED, f"Paths that are not found from {here} are read from {base}")
            return Path(os.path.abspath(path))
    return None


def local(account: Account, name: str) -> Path:
    """Absolute, so that the result can be saved in any folder."""
    if found := find(account, name):
        return found
    path = Path(os.path.abspath(os.path.expanduser(name)))
    account.say(Kind.ASSUMED, f"{path} will exist when the run starts. It does not now")
    return path


def is_hub_id(account: Account, name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and find(account, name) is None


def folder_or_id(account: Account, name: str) -> str:
    return name if is_hub_id(account, name) else str(local(account, name))


@dataclass
class _Hub:
    is_down: bool = False


_HUB = _Hub()


@cache
def hub_file(repo: str, name: str, revision: str | None = None, repo_type: str = "model") -> Path | None:
    """From the Hub, or else from its cache. None if it cannot be had, which the caller must say."""
    import huggingface_hub as hub
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        if not _HUB.is_down:  # a download would try again for half a minute, and an import can do without
            address = hub.hf_hub_url(repo, name, revision=revision, repo_type=repo_type)
            hub.get_hf_file_metadata(address, timeout=5)
            return Path(hub.hf_hub_download(repo, name, revision=revision, repo_type=repo_type))
    except (OSError, ValueError, httpx.HTTPError, hub.errors.EntryNotFoundError) as error:
        _HUB.is_down = isinstance(error, httpx.TransportError)
    try:
        cached = hub.try_to_load_from_cache(repo, name, revision=revision, repo_type=repo_type)
    except hub.errors.HFValidationError:
        return None
    return Path(cached) if isinstance(cached, str) else None


def model_file(account: Account, name: str) -> Path | None:
    """A file of the model that the run will load."""
    settings = account.settings | account.overrides
    model = os.path.expanduser(str(settings.get("model.path") or ""))
    if os.path.isdir(model):
        return Path(model, name).absolute() if os.path.isfile(Path(model, name)) else None
    revision = settings.get("model.revision")
    return hub_file(model, name, str(revision) if revision else None) if is_hub_id(account, model) else None
