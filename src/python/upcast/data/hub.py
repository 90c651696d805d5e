"""Downloads from the Hugging Face Hub. huggingface_hub itself applies HF_TOKEN, HF_HOME, HF_ENDPOINT and
HF_HUB_OFFLINE, and locks its cache against other jobs."""

from __future__ import annotations

import glob
import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote

from fsspec.utils import glob_translate
from huggingface_hub import (
    cached_assets_path,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

# Its HTTP package differs by release. mypy cannot read the computed __all__ that exports it.
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from . import InputError, brief, splits

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# A run that was prepared without these goes on offline.
_NOT_FOR_TRAINING = ("adapter_config.json", "hf_quant_config.json", "*processor_config.json")
_DOWNLOADS_AT_ONCE = 8
_PREPARE = "Run `upcast prepare` where the Hub can be reached, with the same HF_HOME."


def fetch_model(key: str, repo: str, revision: str, files: list[str], weights: bool) -> str:
    """The snapshot's folder, holding those of `files` that exist. `key` is the setting that named it."""
    with _explained(f"{key}: {repo!r}", revision):
        wanted = files + ([_WEIGHTS, _INDEX] if weights else [])
        try:
            folder = _snapshot(repo, "model", revision, wanted)
        except errors.IncompleteSnapshotError:
            wanted = [name for name in wanted if name not in _NOT_FOR_TRAINING]
            folder = _snapshot(repo, "model", revision, wanted)
        if not weights or (folder / _WEIGHTS).is_file():
            return str(folder)
        if not (folder / _INDEX).is_file():
            raise InputError(
                f"{key}: {repo!r} has no {_WEIGHTS}{_cache_hint()}, and Upcast reads only safetensors. If a "
                "pull request on its Hub page adds them, set model.revision to refs/pr/NUMBER. Or load the "
                "model in transformers, call save_pretrained(FOLDER) on it and its tokenizer, and set "
                f"{key} to FOLDER."
            )
        # The index names the shards; repositories often hold a second copy of the weights besides. The
        # folder's name is the commit, which keeps both downloads on one revision.
        shards = _shards(folder / _INDEX)
        if not all((folder / name).is_file() for name in shards):
            _snapshot(repo, "model", folder.name, [glob.escape(name) for name in shards])
        for name in shards:
            if not (folder / name).is_file():
                raise InputError(f"{key}: {repo!r} lacks {brief(name)}{_cache_hint()}.")
        return str(folder)


def has_weights(repo: str, revision: str) -> bool:
    """Whether the cache holds all of a model's weights. The Hub is not asked."""

    def cached(name: str) -> Path | None:
        path = try_to_load_from_cache(repo, name, revision=revision)
        return Path(path) if isinstance(path, str) else None

    try:
        index = cached(_INDEX)
    except errors.HFValidationError:  # the name of a folder that is gone
        return False
    return bool(cached(_WEIGHTS) or (index and all(map(cached, _shards(index)))))


def fetch_data(address: str) -> list[str]:
    """The local files of hf://datasets/OWNER/NAME[@REVISION]/PATH, where PATH may be a glob. In place of
    /PATH, ?name=SUBSET&split=SPLIT gives the arguments of `datasets.load_dataset`."""
    match = re.fullmatch(
        r"hf://datasets/([^/@?]+/[^/@?]+)(?:@(refs/\w+/\w+|[^/?]+))?(?:/(.+)|\?(.*))?", address
    )
    if not match:
        raise InputError(
            f"{address!r} is not of the form hf://datasets/OWNER/NAME[@REVISION]/FILE, or "
            "hf://datasets/OWNER/NAME[@REVISION]?name=SUBSET&split=SPLIT."
        )
    repo, revision, pattern = match[1], unquote(match[2] or "main"), match[3]
    with _explained(f"The data set {repo!r}", revision):
        # This downloads no file. It settles the commit, and leaves its listing in the cache for offline jobs.
        folder = _snapshot(repo, "dataset", revision, [])
        if not pattern:
            return _fetch_split(repo, folder, match[4] or "")
        names = _matches(pattern, _listing(repo, folder, pattern))
        if not names:
            raise InputError(f"No file of the data set {repo!r} matches {brief(pattern)}.")
        return _download(repo, folder, names)


def _download(repo: str, folder: Path, names: list[str]) -> list[str]:
    # snapshot_download would take the names for patterns, and try each on every file.
    download = partial(hf_hub_download, repo, repo_type="dataset", revision=folder.name)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return [str(path) for path in pool.map(download, names)]


def _fetch_split(repo: str, folder: Path, query: str) -> list[str]:
    """A whole split is its own files. A part of one, or several joined, is written to the cache once."""
    given = parse_qs(query, keep_blank_values=True)
    data_files = given.pop("data_files", [])
    # A space is a + that was written as it is, as in train+test.
    selection = given.pop("split", ["train"])[-1].replace(" ", "+")
    name, data_dir = (given.pop(key, [""])[-1] for key in ("name", "data_dir"))
    listing = _listing(repo, folder, "**")
    try:
        if given:
            raise InputError(
                f"{brief(next(iter(given)))} is not one of name, split, data_dir and data_files."
            )
        with splits.outline(listing, lambda file: _download(repo, folder, [file])[0]) as outline:
            files = {
                split: _download(
                    repo, folder, splits.files_of_split(outline, split, name, data_dir, data_files)
                )
                for split in splits.splits_in(selection)
            }
        if selection in files and not files[selection][0].endswith(".arrow"):
            return files[selection]
        key = hashlib.sha256(f"{folder.name}?{query}".encode()).hexdigest()[:32]
        rows = cached_assets_path("upcast", repo) / f"{key}.parquet"
        if not rows.is_file():
            splits.write_selection(files, selection, rows)
        return [str(rows)]
    except InputError as error:
        raise InputError(f"The data set {repo!r}: {error}") from error


def _snapshot(repo: str, repo_type: str, revision: str, patterns: list[str]) -> Path:
    download = partial(
        snapshot_download, repo, repo_type=repo_type, revision=revision, allow_patterns=patterns
    )
    try:
        return Path(download())
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, httpx.HTTPError) as error:
        # Without the Hub, huggingface_hub turns to its cache for a branch, but not for a commit.
        if not re.fullmatch("[0-9a-f]{40}", revision):
            raise
        try:
            return Path(download(local_files_only=True))
        except errors.LocalEntryNotFoundError as missing:
            raise missing from error.__cause__ or error


def _listing(repo: str, folder: Path, pattern: str) -> set[str]:
    """The names of a data set's files. Those in `folder` may be only some of them."""
    try:
        return {file.path for file in get_cached_repo_tree(repo, repo_type="dataset", revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError as error:
        if (folder / pattern).is_file():
            return {pattern}
        raise InputError(
            f"The Hub is out of reach, and {constants.HF_HUB_CACHE} does not say which files of the data set "
            f"{repo!r} match {brief(pattern)}. {_PREPARE}"
        ) from error


def _matches(pattern: str, names: set[str]) -> list[str]:
    """As HfFileSystem.glob, which cannot work offline. As for local files, the name of a file or folder that
    exists is text, and a wildcard passes over hidden files such as .gitattributes."""
    if pattern in names:
        return [pattern]
    folders = (f"{parent}/" for parent in PurePosixPath(pattern).parents)
    folder = next((each for each in folders if any(name.startswith(each) for name in names)), "")
    rest = pattern.removeprefix(folder)
    try:
        matcher = re.compile(re.escape(folder) + glob_translate(rest))
    except (ValueError, re.error) as error:
        raise InputError(f"The glob {brief(pattern)} cannot be used: {error}.") from error
    return sorted(
        name
        for name in names
        if matcher.match(name) and (_is_hidden(rest) or not _is_hidden(name.removeprefix(folder)))
    )


def _is_hidden(path: str) -> bool:
    return "/." in f"/{path}"


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{index} is not an index of safetensors files: {brief(error)}") from error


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
        raise InputError(f"{subject} has no revision {brief(revision)}.") from error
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
            f"{brief(revision)}, and {reason}. {_PREPARE}"
        ) from error
    except httpx.HTTPError as error:  # huggingface_hub's transport, and the base of its HTTP errors
        raise InputError(f"{subject} cannot be downloaded: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
