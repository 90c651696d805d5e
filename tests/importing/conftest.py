from functools import partial

import pytest


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """imported(config, *overrides, gpus=None) translates it, in an empty working directory and offline."""
    from harness.importing import Imported
    from harness.launch import PROGRAM

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UPCAST_PROGRAM", str(PROGRAM))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return partial(Imported, tmp_path)
