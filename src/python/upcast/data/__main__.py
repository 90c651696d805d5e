"""Serves requests: each a line of JSON on stdin, answered on stdout by {"result": ...} or {"error": ...}."""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from . import InputError, Json


def _serve(request: Json) -> Any:
    if request["task"] == "fetch_model":
        from .hub import fetch_model

        return fetch_model(
            request["key"], request["id"], request["revision"], request["files"], request["weights"]
        )
    if request["task"] == "has_weights":
        from .hub import has_weights

        return has_weights(request["id"], request["revision"])
    if request["task"] == "fetch_data":
        from .hub import fetch_data

        return fetch_data(request["address"])
    if request["task"] == "build_tokenizer":
        from .tokenizer_entry import build_tokenizer

        return build_tokenizer(request)
    if request["task"] == "find_labels":
        from .classes import find_labels

        return find_labels(request["key"], request["sources"])
    if request["task"] != "build_store":
        from .prompts import serve_prompts

        return serve_prompts(request)
    from .build import StoreBuilder
    from .judged_build import JudgedBuilder
    from .tokenizer import load_shared

    source = request["tokenizer"]
    kind = StoreBuilder if request["settings"]["objective"] == "sft" else JudgedBuilder
    builder = kind(Path(request["folder"]), request["settings"], lambda: source and load_shared(source))
    if request["by_glob"]:
        builder.leave_out(list(map(Path, request["evaluation"])), request["by_glob"])
    return builder.build(request["key"], request["files"], request["fraction"], request["terminal_columns"])


def _reply(request: Json) -> Json:
    try:
        return {"result": _serve(request)}
    except InputError as error:
        return {"error": str(error), "bad_input": True}
    except ModuleNotFoundError as error:
        problem = (
            f"{sys.executable} has no module {error.name}. Install it there (launch/setup does), "
            "or set UPCAST_PYTHON to an interpreter that has it."
        )
    except MemoryError:
        problem = "Cannot prepare the data: out of memory."
    except OSError as error:
        problem = f"Cannot prepare the data: {error}"
    return {"error": problem, "bad_input": False}


def _receive(requests: queue.SimpleQueue[bytes]) -> None:
    """The parent holds stdin open for as long as it needs this process, and clears up after it."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # transformers imports torch if it finds it, which takes 0.7 GiB and several seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[requests], daemon=True).start()

    replies = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    try:
        while True:
            print(json.dumps(_reply(json.loads(requests.get())), ensure_ascii=False), file=replies)
    except BaseException:  # a fault of ours. Python cannot shut down while the other thread holds stdin
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    main()
