"""`upcast import`: turns a config of Axolotl, LLaMA-Factory or TRL into Upcast's."""

from .command import main

__all__ = ["main"]
