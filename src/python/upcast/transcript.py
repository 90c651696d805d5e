"""Sorts a command's stderr into lines to show, its progress, its error, and mpirun's remarks."""

from __future__ import annotations

import re
from collections import deque

from .displays import Display

_ERROR = "error: "
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TQDM = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*(/s|s/\w+)(, .*)?\]\s*$")  # of tokenizing and downloading
_STEP = re.compile(r"(\[\S+\] )?step \d+/\d+ ")
_STOP = re.compile(r"(\[\S+\] )?Stopped at step ")
# Open MPI takes any status but 0 for an abort, and says so between two rules.
_RULE = re.compile(r"-{55,}")
_REMARK = re.compile(r"\w+: Forwarding signal \d+|\[\S+:\d+\] (\d+ more process|Set MCA parameter)")


class Transcript:
    def __init__(self, display: Display, has_launcher: bool) -> None:
        self._display = display
        self._has_launcher = has_launcher
        self._unfinished = ""
        self._status = ""  # the newest, until it is shown
        self._in_remark = False
        self._remarks: list[str] = []
        self._recent: deque[str] = deque(maxlen=5)
        self._held: list[str] = []  # an error and all that has followed it
        self.last_stop = ""

    def add(self, text: str) -> None:
        *pieces, self._unfinished = re.split(r"(?<=[\r\n])", self._unfinished + text)
        for piece in pieces:
            words = _CONTROL.sub("", piece[:-1])
            if piece.endswith("\r") or (_TQDM.search(words) and not self._held):
                self._take_status(words)
            elif not self._is_remark(words):
                self._take_line(words)
        if _TQDM.search(self._unfinished):  # it puts the carriage return first
            self._take_status(_CONTROL.sub("", self._unfinished))
        self._show_status()

    def finish(self, text: str) -> None:
        self.add(text + "\n")

    def show_all(self, text: str) -> None:
        for line in filter(None, text.split("\n")):
            self._display.line(line)

    def release(self) -> None:
        """Shows the error, which no exception is going to carry."""
        self.show_all("\n".join(self._held))
        self._held = []

    def error(self) -> str:
        return "\n".join(self._held).removeprefix(_ERROR).strip()

    def last_words(self) -> list[str]:
        """Where the program has named no cause, these may."""
        return [*self._recent, *self._remarks]

    def _is_remark(self, line: str) -> bool:
        if not self._has_launcher:
            return False
        if _RULE.fullmatch(line):
            self._in_remark = not self._in_remark
            return True
        if self._in_remark and line.startswith(_ERROR):  # the ranks write to the same file
            return False
        if self._in_remark and line:
            self._remarks.append(line)
        return self._in_remark or bool(_REMARK.match(line))

    def _take_status(self, status: str) -> None:
        if status.strip():
            self._go_on()
            self._status = status

    def _take_line(self, line: str) -> None:
        if line.startswith(_ERROR) or _STEP.match(line):
            self._go_on()
        if _STOP.match(line):
            self.last_stop = line
        if self._held or line.startswith(_ERROR):
            self._held.append(line)
        elif line.strip():
            self._show_status()
            self._display.line(line)
            self._recent.append(line)

    def _go_on(self) -> None:
        """A sweep outlives the error of a member."""
        if self._held and self._held[0].startswith(f"{_ERROR}["):
            self.release()

    def _show_status(self) -> None:
        if self._status:
            self._display.status(self._status)
        self._status = ""
