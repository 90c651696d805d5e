"""Serves one request: a line of JSON on stdin, answered on stdout by {"result": ...} or {"error": ...}."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from typing import Any

from . import InputError, Json


def _serve(request: Json) -> Any:
    if request["task"] == "fetch_model":
        from .hub import fetch_model

        return fetch_model(
            request["key"], request["id"], request["revision"], request["files"], request["weights"]
        )
    if request["task"] == "fetch_data":
        from .hub import fetch_data

        return fetch_data(request["address"])
    from .cache import fill_cache

    return fill_cache(request)


def _stop_with_parent() -> None:
    """The parent holds stdin open for as long as it lives."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    # Leaving through an exception removes the half-built cache entry.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    threading.Thread(target=_stop_with_parent, daemon=True).start()

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for the reply
    try:
        reply = {"result": _serve(request)}
    except InputError as error:
        reply = {"error": str(error), "bad_input": True}
    except ModuleNotFoundError as error:
        reply = {
            "error": f"{sys.executable} has no module {error.name}. Install it there (launch/setup does), "
            "or set UPCAST_PYTHON to an interpreter that has it.",
            "bad_input": False,
        }
    except OSError as error:
        reply = {"error": f"Cannot prepare the data: {error}", "bad_input": False}
    if "error" in reply:
        reply["error"] = reply["error"].encode(errors="replace").decode()
    with replies:
        json.dump(reply, replies)


if __name__ == "__main__":
    main()
