"""What a sender tells the user. It warns once, and never shows a credential."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from urllib.parse import quote, unquote

from ..data import printable

NOTHING_IS_LOST = (
    "Training does not wait for it. What it misses is sent when it is back, "
    "or by the same command later, even of a finished run"
)

_ADDRESSES = (
    "MLFLOW_TRACKING_URI",
    "WANDB_BASE_URL",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "http_proxy",
    "https_proxy",
)
_KEYS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "WANDB_API_KEY")


def public_address(address: str) -> str:
    """Without the user, the password and the query, where a database's address may have them."""
    return re.sub(r"(?<=://).*@", "", address, flags=re.DOTALL).partition("?")[0]


def _secrets() -> set[str]:
    found = {os.environ.get(name, "") for name in _KEYS}
    for name in _ADDRESSES:
        credentials, _, rest = os.environ.get(name, "").partition("://")[2].rpartition("@")
        password = credentials.split(":", 1)[-1]
        # A client that fails to parse the address may quote any part of it.
        found |= {credentials, password, *re.split(r"[:/?#@]", password), rest.partition("?")[2]}
    return {form for secret in found for form in (secret, quote(secret), unquote(secret)) if form}


def brief_error(error: BaseException) -> str:
    """The root of a network error, which the clients wrap in several layers, or else the error's message."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionError | TimeoutError):
            error = cause
        cause = cause.__cause__ or cause.__context__
    text = str(error) or type(error).__name__
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = " ".join(text.split()).rstrip(".")
    return text if len(text) <= 300 else text[:300] + "..."


class Messages:
    def __init__(self, descriptor: int, on_terminal: bool) -> None:
        self._descriptor = descriptor
        self._erase = "\x1b[K" if on_terminal else ""  # the cursor rests at the start of the progress bar
        self._first_warning = threading.Lock()

    def info(self, text: str) -> None:
        with suppress(OSError):  # nobody reads the output of a job that was killed
            os.write(self._descriptor, f"{self._erase}{printable(text)}\n".encode())

    def warn(self, text: str) -> None:
        if self._first_warning.acquire(blocking=False):
            self.info(f"warning: report.to: {text}")
