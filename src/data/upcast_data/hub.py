"""Downloads from the Hugging Face Hub. huggingface_hub itself applies HF_TOKEN, HF_HOME, HF_ENDPOINT and
HF_HUB_OFFLINE, and locks its cache against other jobs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from glob import has_magic
from pathlib import Path
from urllib.parse import unquote

import httpx
from huggingface_hub import constants, errors, snapshot_download

from . import InputError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# A run that was prepared without these goes on offline.
_NOT_FOR_TRAINING = ("adapter_config.json", "hf_quant_config.json")


def fetch_model(key: str, repo: str, revision: str, files: list[str], weights: bool) -> str:
    """The snapshot's folder, holding those of `files` that exist. `key` is the setting that named it."""
    with _explained(f"{key}: '{repo}'", revision):
        wanted = files + ([_WEIGHTS, _INDEX] if weights else [])
        try:
            folder = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted))
        except errors.IncompleteSnapshotError:
            wanted = [name for name in wanted if name not in _NOT_FOR_TRAINING]
            folder = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted))
        if not weights or (folder / _WEIGHTS).is_file():
            return str(folder)
        if not (folder / _INDEX).is_file():
            raise InputError(
                f"{key}: '{repo}' has no {_WEIGHTS}{_cache_hint()}. Upcast reads only safetensors."
            )
        # The index names the shards; repositories often hold a second copy of the weights besides. The
        # folder's name is the commit, which keeps both downloads on one revision.
        shards = _shards(folder / _INDEX)
        if not all((folder / name).is_file() for name in shards):
            snapshot_download(repo, revision=folder.name, allow_patterns=shards)
        for name in shards:
            if not (folder / name).is_file():
                raise InputError(f"{key}: '{repo}' lacks {name}{_cache_hint()}.")
        return str(folder)


def fetch_data(address: str) -> list[str]:
    """The local files of hf://datasets/OWNER/NAME[@REVISION]/PATH, where PATH may be a glob."""
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.+)", address)
    if not match:
        raise InputError(f"'{address}' is not of the form hf://datasets/OWNER/NAME[@REVISION]/FILE.")
    repo, revision, pattern = match[1], unquote(match[2] or "main"), match[3]
    with _explained(f"The data set '{repo}'", revision):
        folder = Path(
            snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=[pattern])
        )
    found = folder.glob(pattern) if has_magic(pattern) else [folder / pattern]
    files = sorted(str(path) for path in found if path.is_file())
    if not files:
        raise InputError(f"No file of the data set '{repo}' matches '{pattern}'{_cache_hint()}.")
    return files


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of safetensors files: {error!r}") from error


def _cache_hint() -> str:
    return " in the local cache, and HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else ""


@contextmanager
def _explained(subject: str, revision: str) -> Iterator[None]:
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{subject} is gated. Accept its terms on its Hub page, then {log_in}.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{subject} has no revision '{revision}'.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{subject} is not a local folder, and the Hub does not show it. Check the spelling; "
            f"if it is private, {log_in}."
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{subject} is neither a local folder nor a Hub id (OWNER/NAME).") from error
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        reason = (
            "HF_HUB_OFFLINE is set"
            if constants.HF_HUB_OFFLINE
            else f"the Hub gave: {_first_line(cause or error)}"
        )
        raise InputError(
            f"{subject} is not a local folder, nor whole in {constants.HF_HUB_CACHE} at revision "
            f"'{revision}', and {reason}. Run `upcast prepare` where the Hub can be reached, "
            "with the same HF_HOME."
        ) from error
    except httpx.HTTPError as error:  # huggingface_hub's transport, and the base of its HTTP errors
        raise InputError(f"{subject} cannot be downloaded: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
