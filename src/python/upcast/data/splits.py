"""Asks the `datasets` library which files make up a split, as `load_dataset` would choose them."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import InputError, brief

DESCRIPTIONS = ("README.md", ".huggingface.yaml")  # the files that may define subsets and splits


def files_of_split(
    folder: Path, split: str, name: str = "", data_dir: str = "", data_files: Sequence[str] = ()
) -> list[str]:
    """Relative to `folder`. Of its files only the descriptions are read, so the others may be empty."""
    with _library() as (datasets, scratch):
        builder = datasets.load_dataset_builder(
            str(folder), name or None, data_dir or None, list(data_files) or None, cache_dir=scratch
        )
    splits = {str(each): files for each, files in builder.config.data_files.items()}
    if split not in splits:
        raise InputError(f"it has no split {brief(split)}, only {', '.join(map(brief, splits))}.")
    return [os.path.relpath(file, folder.resolve()) for file in splits[split]]


@contextmanager
def outline(names: Iterable[str], fetch: Callable[[str], str]) -> Iterator[Path]:
    """A folder that looks like the repository with those files, without its data."""
    with tempfile.TemporaryDirectory(prefix="upcast-outline-") as scratch:
        for name in names:
            path = Path(scratch, name)
            if path.resolve().is_relative_to(Path(scratch).resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(Path(fetch(name)).read_bytes() if name in DESCRIPTIONS else b"")
        yield Path(scratch)


def splits_in(selection: str) -> list[str]:
    """The splits that a selection such as train[:10%]+test draws on."""
    return re.sub(r"\[[^\]]*\]|\s", "", selection).split("+")


def write_selection(files: dict[str, list[str]], selection: str, target: Path) -> None:
    """Saves those rows of the splits' files as Parquet."""
    with _library() as (datasets, scratch), tempfile.TemporaryDirectory(dir=target.parent) as beside:
        links: dict[str, list[str]] = {split: [] for split in files}
        for split, paths in files.items():  # the library would take the files' own names for globs
            for number, path in enumerate(paths):
                link = Path(beside, f"{split}-{number}{''.join(Path(path).suffixes[-2:])}")
                link.symlink_to(path)
                links[split].append(link.name)
        rows = datasets.load_dataset(beside, data_files=links, split=selection, cache_dir=scratch)
        rows.to_parquet(Path(beside, "rows"))
        Path(beside, "rows").replace(target)


@contextmanager
def _library() -> Iterator[tuple[Any, str]]:
    import datasets

    datasets.disable_progress_bars()
    # Our processes keep torch out with a None there, which `datasets` would take for a loaded module.
    hides_torch = sys.modules.get("torch", True) is None
    if hides_torch:
        del sys.modules["torch"]
    try:
        with tempfile.TemporaryDirectory(prefix="upcast-datasets-") as scratch:
            yield datasets, scratch
    except (ValueError, FileNotFoundError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        reason = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
        raise InputError(f"`datasets` cannot load it: {reason[:400].rstrip('.')}.") from error
    finally:
        if hides_torch:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
