"""Counts each rank's messages, files and bytes from outside the program.

A preloaded library (unit/dist/counter) sees the files and Upcast's own sends. Open MPI's monitoring sees
every message, so it adds those inside MPI's collectives.
"""

import re
import tempfile
from collections import defaultdict, namedtuple
from pathlib import Path

from harness.launch import MPIRUN, PROGRAM, Process

COUNTER = PROGRAM.parent / "tests/libcall_counter.so"
TAGS = ["watchdog", "host", "tensor"]  # as in dist/mpi_calls.h
# The first that matches a path is its kind.
FILE_KINDS = {
    "checkpoint": r"/checkpoints/[^/]+/[^/]+$",
    "saved base": r"/\.?base[^/]*/[^/]+$",
    "model": r"/model/[^/]+$",
    "other": r"",
}

Call = namedtuple("Call", "time bytes object")


class Rank:
    """What one rank did in one launch. A kind is one of TAGS or of FILE_KINDS, or "file" for any file."""

    def __init__(self, log, profile):
        self._calls = defaultdict(list)
        for line in log.read_text().splitlines():
            time, verb, size, target = line.split(" ", 3)
            if verb == "send":
                tag, target = target.split()
                kind = TAGS[int(tag)]
            else:
                kind = next(kind for kind, pattern in FILE_KINDS.items() if re.search(pattern, target))
                self._calls[verb, "file"].append(Call(float(time), int(size), target))
            self._calls[verb, kind].append(Call(float(time), int(size), target))
        sent = re.findall(r"^[EI]\t\d+\t\d+\t(\d+) bytes\t(\d+) msgs sent", profile.read_text(), re.MULTILINE)
        self._all_bytes, self._all_messages = (sum(map(int, column)) for column in zip(*sent, strict=True))

    def calls(self, verb, kind):
        return self._calls[verb, kind]

    def objects(self, verb, kind):
        """The number of different files, or of peers."""
        return len({call.object for call in self.calls(verb, kind)})

    def count(self, verb, kind):
        if kind == "host":
            return self._all_messages - self.count(verb, "watchdog") - self.count(verb, "tensor")
        return len(self.calls(verb, kind))

    def bytes(self, verb, kind):
        if kind == "host":
            return self._all_bytes - self.bytes(verb, "watchdog") - self.bytes(verb, "tensor")
        return sum(call.bytes for call in self.calls(verb, kind))


def count_calls(words, ranks, folder):
    """Runs a program under mpirun, and returns a Rank for each rank. Only files under `folder` count."""
    assert COUNTER.is_file(), f"{COUNTER} is missing: ninja -C build call_counter"
    with tempfile.TemporaryDirectory(prefix="upcast-counts-") as logs:
        exported = {"LD_PRELOAD": COUNTER, "CALL_LOGS": logs, "COUNTED_FOLDER": folder.resolve()}
        monitoring = {
            "OMPI_MCA_pml": "ob1,monitoring",
            "OMPI_MCA_pml_monitoring_enable": 1,
            "OMPI_MCA_pml_monitoring_enable_output": 3,
            "OMPI_MCA_pml_monitoring_filename": f"{logs}/mpi",
        }
        options = [word for name, value in exported.items() for word in ("-x", f"{name}={value}")]
        with Process([*MPIRUN, "-np", ranks, *options, *words], monitoring, folder) as process:
            process.wait()
        return [Rank(Path(logs, str(rank)), Path(logs, f"mpi.{rank}.prof")) for rank in range(ranks)]
