"""Generates the quickstart's data: customers' orders, each answered by one line of JSON.

Run it from anywhere: python configs/data/make_orders.py [FOLDER]
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

TRAIN_RECORDS = 192
EVAL_RECORDS = 16

COUNTS = dict(enumerate(["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], 2))
ITEMS = ["lamps", "chairs", "books", "clocks", "tables", "boxes", "candles", "plates", "maps", "drums"]
CITIES = ["Paris", "Berlin", "Tokyo", "Cairo", "Madrid", "Boston", "Delhi", "Sydney", "Rome", "Toronto"]
REQUESTS = [
    "Please send {count} {item} to {city}.",
    "Our {city} office needs {count} {item}.",
    "Can you ship {count} {item} to {city}?",
    "I am in {city} and want {count} {item}.",
    "We are out of {item} in {city}. Send {count}.",
]


def draw(order: object) -> bytes:
    """Stands in for a random number, and is the same in every version of Python."""
    return hashlib.sha256(repr(order).encode()).digest()


def record(count: int, item: str, city: str) -> str:
    request = REQUESTS[draw((count, item, city))[-1] % len(REQUESTS)]
    messages = [
        {"role": "user", "content": request.format(count=COUNTS[count], item=item, city=city)},
        {"role": "assistant", "content": json.dumps({"item": item, "count": count, "city": city})},
    ]
    return json.dumps({"messages": messages}) + "\n"


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    # No order appears twice, so evaluation asks only for unseen ones.
    lines = [record(*order) for order in sorted(itertools.product(COUNTS, ITEMS, CITIES), key=draw)]
    (folder / "orders-train.jsonl").write_text("".join(lines[:TRAIN_RECORDS]))
    (folder / "orders-eval.jsonl").write_text("".join(lines[-EVAL_RECORDS:]))


if __name__ == "__main__":
    main()
