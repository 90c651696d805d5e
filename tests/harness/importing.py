"""Translates other tools' configs in this process, which is many times quicker than `upcast import`."""

import yaml

from harness.text import InputError  # that module puts the package on the path

# isort: split
from upcast.importing import places
from upcast.importing.account import Kind
from upcast.importing.command import translate

__all__ = ["AXOLOTL", "LLAMA_FACTORY", "TRL", "Imported", "InputError", "Kind"]

AXOLOTL = {
    "base_model": "acme/tiny",
    "adapter": "lora",
    "learning_rate": "1e-4",
    "datasets": [{"path": "acme/set", "type": "chat_template"}],
}
LLAMA_FACTORY = {
    "model_name_or_path": "acme/tiny",
    "do_train": True,
    "dataset_dir": "ONLINE",
    "dataset": "acme/set",
}
TRL = {"model_name_or_path": "acme/tiny", "dataset_name": "acme/set", "use_peft": True}


class Imported:
    """The result for a config that is saved in `folder`."""

    def __init__(self, folder, config, *words, gpus=None, name="config.yaml"):
        places.hub_file.cache_clear()
        self.file = folder / name
        self.file.write_text(yaml.safe_dump(config, sort_keys=False))
        self.account, self.tool = translate(self.file, None, gpus, list(words))
        self.settings = self.account.settings

    def listed(self, *kinds):
        return {entry.key for entry in self.account.entries if entry.kind in (kinds or Kind)} - {""}

    def said(self, kind):
        return "\n".join(f"{entry.key} {entry.text}" for entry in self.account.entries if entry.kind is kind)

    def of(self, expected):
        """The settings to compare with `expected`, in which None stands for one that is left out."""
        return {key: self.settings.get(key) for key in expected}
