"""Finds this package's program, and the MPI that it was built with, whatever PATH holds."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from .errors import UpcastError

_PACKAGES = Path(__file__).resolve().parent.parent
# The package lies in CHECKOUT/src/python, PREFIX/share/upcast/python or PREFIX/lib/python3.N/site-packages.
_IN_CHECKOUT = _PACKAGES.parts[-2:] == ("src", "python")

_MPI_DEFAULTS = {
    # Containers run as root, which Open MPI otherwise refuses.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Ranks may outnumber cores. The names are Open MPI 4's and 5's; other MPIs allow it anyway.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_program() -> Path:
    own = _PACKAGES.parent.parent / "build/upcast" if _IN_CHECKOUT else _PACKAGES / "../../../bin/upcast"
    named = os.environ.get("UPCAST_PROGRAM")
    program = Path(named or own).resolve()
    if not os.access(program, os.X_OK):
        remedy = "Run launch/setup" if _IN_CHECKOUT else "Install Upcast again"
        raise UpcastError(f"The program {program} is missing. {'Check UPCAST_PROGRAM' if named else remedy}.")
    return program


def launcher(program: Path, ranks: int) -> list[str]:
    """The words that go before the program's."""
    if ranks == 1:
        return []
    notes = [folder / "share/upcast/mpirun" for folder in (program.parent, program.parent.parent)]
    built_with = [note.read_text().removesuffix("\n") for note in notes if note.is_file()]
    # A wheel may have come from a machine that has its MPI elsewhere.
    mpirun = next(filter(None, map(shutil.which, [*built_with, "mpirun"])), None)
    if mpirun is None:
        raise UpcastError(
            f"{ranks} ranks need mpirun. Put that of the MPI that Upcast was built with on PATH."
        )
    return [mpirun, "-np", str(ranks), "--bind-to", "none"]


def environment() -> dict[str, str]:
    # pip has given this interpreter what preparing text needs, and `pip install --user` puts none in bin/.
    python = {"UPCAST_PYTHON": sys.executable} if _PACKAGES.name.endswith("-packages") else {}
    return _MPI_DEFAULTS | python | dict(os.environ)
