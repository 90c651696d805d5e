"""Writes the imported config, and the account of it. A user's text stays text in both."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from typing import Any

import yaml

from ..data import Json, printable
from .account import Account, Kind, as_number
from .reading import SECTIONS

_WIDTH = 110


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """PyYAML would leave 1e-4 unquoted, and write a control character of Unicode's as it is."""
        if not text.isprintable():
            self.allow_unicode = False
        is_ambiguous = not text.isprintable() or as_number(text) is not None
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_ambiguous else None)

    def represent_map(self, values: Json) -> yaml.MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", values, flow_style=False)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(dict, _Dumper.represent_map)


def settings_text(settings: Json) -> str:
    nested: Json = {}
    for key in sorted(settings, key=lambda key: SECTIONS.index(key.partition(".")[0])):
        *sections, leaf = key.split(".")
        section = nested
        for name in sections:
            section = section.setdefault(name, {})
        section[leaf] = settings[key]
    options: Json = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None, "width": 1 << 20}
    return "\n".join(yaml.dump({name: value}, Dumper=_Dumper, **options) for name, value in nested.items())


def account_lines(account: Account, kinds: list[Kind]) -> list[str]:
    """Keys of which the same is said share a line."""
    lines = []
    for kind in kinds:
        keys_by_text: dict[str, list[str]] = defaultdict(list)
        for entry in account.entries:
            if entry.kind is kind:
                keys_by_text[entry.text] += [entry.key] if entry.key else []
        if kind is Kind.DEFAULT:
            items = [", ".join(keys_by_text)] if keys_by_text else []
        else:
            joint = " -> " if kind is Kind.TRANSLATED else ": "
            items = [", ".join(keys) + joint + text if keys else text for text, keys in keys_by_text.items()]
        if items:
            lines.append(f"{kind.value}:")
        for item in items:
            lines += textwrap.wrap(
                printable(item),
                1 << 20 if kind is Kind.YOURS else _WIDTH,  # a command stays on one line
                initial_indent="  - ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    return lines


def config_text(account: Account, title: str) -> str:
    """What may change the result stands above the settings, and the rest of the account below them."""
    kinds = list(Kind)
    routine = kinds.index(Kind.TRANSLATED)
    above, below = (
        [printable(title), *account_lines(account, kinds[:routine])],
        account_lines(account, kinds[routine:]),
    )
    parts = ["".join(f"# {line}\n" for line in lines) for lines in (above, below)]
    return "\n".join([parts[0], settings_text(account.settings), parts[1]])
