"""Generates the quickstart's data: customers' orders, each answered by one line of JSON.

For DPO there are also orders that the customer corrects. The chosen answer follows the correction, and the
rejected one does not. For a classifier, requests.csv has orders, corrections and cancellations.

Run it from anywhere: python configs/data/make_orders.py [FOLDER]
"""

import csv
import hashlib
import itertools
import json
import sys
from pathlib import Path

TRAIN_RECORDS = 192
EVAL_RECORDS = 16
TRAIN_PAIRS = 128
EVAL_PAIRS = 32
LABELLED = 192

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
CORRECTIONS = ["Sorry, I meant {}.", "Actually, make that {}.", "No, wait: {}."]
CANCELLATIONS = ["Forget that.", "No, wait: cancel it.", "Sorry, we no longer need them."]

Order = tuple[int, str, str]


def draw(order: object) -> bytes:
    """Stands in for a random number, and is the same in every version of Python."""
    return hashlib.sha256(repr(order).encode()).digest()


def request(count: int, item: str, city: str) -> str:
    words = REQUESTS[draw((count, item, city))[-1] % len(REQUESTS)]
    return words.format(count=COUNTS[count], item=item, city=city)


def answer(count: int, item: str, city: str) -> dict[str, str]:
    return {"role": "assistant", "content": json.dumps({"item": item, "count": count, "city": city})}


def dialogue(order: Order) -> object:
    return {"messages": [{"role": "user", "content": request(*order)}, answer(*order)]}


def corrected(order: Order) -> tuple[str, Order]:
    """The request with a correction, and the order that is meant."""
    count, item, city = order
    others = [
        [((other, item, city), COUNTS[other]) for other in COUNTS if other != count],
        [((count, other, city), other) for other in ITEMS if other != item],
        [((count, item, other), other) for other in CITIES if other != city],
    ][draw(order)[-2] % 3]
    meant, word = others[draw(order)[-3] % len(others)]
    correction = CORRECTIONS[draw(order)[-4] % len(CORRECTIONS)].format(word)
    return f"{request(*order)} {correction}", meant


def pair(order: Order) -> object:
    text, meant = corrected(order)
    return {
        "prompt": [{"role": "user", "content": text}],
        "chosen": [answer(*meant)],
        "rejected": [answer(*order)],
    }


def labelled(order: Order) -> tuple[str, str]:
    cancellation = CANCELLATIONS[draw(order)[-4] % len(CANCELLATIONS)]
    return [
        (request(*order), "order"),
        (corrected(order)[0], "correction"),
        (f"{request(*order)} {cancellation}", "cancellation"),
    ][draw(order)[-5] % 3]


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    # No order appears twice, so evaluation asks only for unseen ones.
    orders = sorted(itertools.product(COUNTS, ITEMS, CITIES), key=draw)
    unused = orders[TRAIN_RECORDS:-EVAL_RECORDS]
    for name, records in {
        "orders-train": map(dialogue, orders[:TRAIN_RECORDS]),
        "orders-eval": map(dialogue, orders[-EVAL_RECORDS:]),
        "corrections-train": map(pair, unused[:TRAIN_PAIRS]),
        "corrections-eval": map(pair, unused[-EVAL_PAIRS:]),
    }.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with (folder / "requests.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("text", "label"), *map(labelled, orders[:LABELLED])]
        )


if __name__ == "__main__":
    main()
