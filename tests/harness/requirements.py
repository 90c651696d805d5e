"""A missing tool or model skips a test on a user's machine. In CI it fails, so nothing goes untested."""

import importlib
import os
import shutil
from pathlib import Path

import pytest


def unavailable(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}, and CI must run every test")
    pytest.skip(reason)


def require_program(name):
    return shutil.which(name) or unavailable(f"{name} is not installed")


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        unavailable(f"{name} cannot be imported: {error}")


def require_hub_model(name, weights=True):
    """The local folder of a Hub model, downloaded unless the cache has it."""
    hub = require_module("huggingface_hub")
    patterns = ["*.json", "*.model", "*.txt", "*.jinja", *(["model*.safetensors"] if weights else [])]
    wanted = "model*.safetensors" if weights else "config.json"
    problem = f"it has no {wanted}"
    for offline in (True, False):
        try:
            folder = hub.snapshot_download(
                name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline
            )
        except Exception as error:  # the client's errors have no common base
            problem = error
        else:
            if any(Path(folder).glob(wanted)):
                return Path(folder)
    unavailable(f"{name} cannot be downloaded: {problem}")
