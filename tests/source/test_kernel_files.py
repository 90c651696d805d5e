"""An operation of kernels/NAME.h is implemented in files called NAME or NAME_something, in every backend."""

import re

import pytest
from harness.launch import ROOT

KERNELS = ROOT / "kernels"
ENTRY_HEADERS = {"reference": "reference.h", "cpu": "cpu.h", "cuda": "operations.h"}
# The files that belong to no one operation, without their endings.
SHARED = {
    "reference": {"backend", "codebooks", "context", "grid", "reference"},
    "composed": set(),
    "cpu": {"backend", "cpu", "simd", "simd_choice", "work"},
    "cpu/simd": {"functions", "vector"},
    "cuda": {"arguments", "backend", "cudnn", "gpu", "launch", "operations"}
    | {"decode", "device", "mma", "ptx", "scaling", "scaling_args"},
}


def entries():
    """Each function pointer of Kernels and FusedKernels, with the NAME of the header that has its type."""
    header_of = {
        signature: header.stem
        for header in KERNELS.glob("*.h")
        for signature in re.findall(r"^using (\w+) =", header.read_text(), re.MULTILINE)
    }
    fields = re.findall(r"^  (\w+)\* (\w+)", (KERNELS / "kernels.h").read_text(), re.MULTILINE)
    return {entry: header_of[signature] for signature, entry in fields}


def implemented_in(folder):
    if folder == "composed":
        declarations, pattern = KERNELS / "kernels.h", r"\* (\w+) = nullptr;"
    else:
        declarations, pattern = KERNELS / folder / ENTRY_HEADERS[folder], r"^\w+ (\w+);"
    return re.findall(pattern, declarations.read_text(), re.MULTILINE)


def belongs_to(file, operation):
    return file.stem == operation or file.stem.startswith(f"{operation}_")


@pytest.mark.parametrize("folder", [*ENTRY_HEADERS, "composed"])
def test_each_entry_is_defined_under_the_name_of_its_header(folder):
    operation_of = entries()
    sources = {file: file.read_text() for file in (KERNELS / folder).glob("*.cpp")}
    assert implemented_in(folder)
    for entry in implemented_in(folder):
        operation = operation_of[entry]
        assert KERNELS / folder / f"{operation}.cpp" in sources, f"{folder} implements {entry}"
        definition = re.compile(rf"^\w[\w:]* (Kernels::)?{entry}\(", re.MULTILINE)
        homes = [file for file, text in sources.items() if definition.search(text)]
        assert homes, f"{folder} declares {entry} and does not define it"
        assert [file.name for file in homes if not belongs_to(file, operation)] == [], entry


def test_each_entry_has_a_reference_or_a_composition():
    assert sorted(implemented_in("reference") + implemented_in("composed")) == sorted(entries())


@pytest.mark.parametrize("folder", SHARED)
def test_every_other_file_is_listed_as_shared(folder):
    operations = set(entries().values())
    files = [file for file in (KERNELS / folder).iterdir() if file.suffix in {".cpp", ".h", ".cu", ".cuh"}]
    others = {file.stem for file in files if not any(belongs_to(file, name) for name in operations)}
    assert others == SHARED[folder]
