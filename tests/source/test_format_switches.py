"""Only codecs, kernels and the config know one storage format from another."""

import re

import pytest
from harness.launch import ROOT

MAY_KNOW = ("src/base/codecs/", "src/config/")
SWITCH = re.compile(
    r"""\bEncoding\b | (\.|->)(encoding|block_rows|block_cols)\b | format(\.|->)nested\b
      | \bStorage::(?!automatic\b) | \benum\s+Storage\b
      | "(\w*f4|\w*fp4|int4|fp8_e\w*)" | \bis_(\w*f4|\w*fp4|int4|fp8)\b""",
    re.VERBOSE,
)


def test_nothing_else_switches_on_a_storage_format():
    sources = [
        path
        for folder in ("src", "dist")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".h", ".cpp", ".cu", ".cuh")
        and not path.relative_to(ROOT).as_posix().startswith(MAY_KNOW)
    ]
    assert ROOT / "src/merge/plan.cpp" in sources
    found = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in sources
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if SWITCH.search(line.partition("//")[0])
    ]
    assert not found, "Ask the format's codec (src/base/codecs/codec.h) instead:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "using kernels::Encoding;",
        "if (a.encoding != b.encoding)",
        "if (task.format.nested)",
        "storage == Storage::bf16",
        'tensor.format == "nf4"',
        "is_mxfp4(weight)",
    ],
)
def test_the_search_sees_a_switch(line):
    assert SWITCH.search(line)
