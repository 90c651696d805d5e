"""How far tokenizing has come: a bar on a terminal, an occasional line in a log, nothing for a quick job."""

from __future__ import annotations

import sys
import time


class Progress:
    """`columns` is the terminal's width, or 0 for a log."""

    def __init__(self, label: str, total_bytes: int, columns: int) -> None:
        self._label = label
        self._total = max(total_bytes, 1)
        self._columns = columns
        self._interval = 0.2 if columns else 30.0
        self._due = time.monotonic() + self._interval
        self._drawn = False

    def update(self, done_bytes: int, records: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._interval
        share = min(done_bytes / self._total, 1.0)
        bar = f"[{'#' * int(share * 24):-<24}] " if self._columns else ""
        line = f"Tokenizing {self._label}: {bar}{share:.0%}, {records:,} records"
        self._drawn = bool(self._columns)
        sys.stderr.write(f"\r{line[: self._columns - 1]}\x1b[K" if self._columns else line + "\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
