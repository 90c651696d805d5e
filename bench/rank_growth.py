"""How each rank's messages, files and bytes grow with the number of ranks: the table of docs/scaling.md.

ninja -C build upcast dist_scenario call_counter && python bench/rank_growth.py [RANKS...]
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness import many_ranks
from harness.launch import PROGRAM, Job
from harness.rank_counts import Call, Rank, count_calls

KIB = 1024
MORE_UPDATES = 4


@dataclass
class Launches:
    """One rank's part in each."""

    start: Rank
    resume: Rank
    longer: Rank  # as `start`, with MORE_UPDATES more
    idle: Rank  # a job that waits for four seconds

    def per_update(self, figure: Callable[[Rank], float]) -> float:
        return (figure(self.longer) - figure(self.start)) / MORE_UPDATES


def per_second(calls: list[Call]) -> float:
    """Without each peer's first and last, which are off the beat."""
    peers = {call.object for call in calls}
    beats = ([call.time for call in calls if call.object == peer][1:-1] for peer in peers)
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in beats)


ROWS: dict[str, Callable[[Launches], float]] = {
    "Watchdog: peers": lambda of: of.idle.objects("send", "watchdog"),
    "Watchdog: messages a second": lambda of: per_second(of.idle.calls("send", "watchdog")),
    "Update: host messages": lambda of: of.per_update(lambda rank: rank.count("send", "host")),
    "Update: host KiB": lambda of: of.per_update(lambda rank: rank.bytes("send", "host")) / KIB,
    "Update: tensor messages": lambda of: of.per_update(lambda rank: rank.count("send", "tensor")),
    "Update: tensor KiB": lambda of: of.per_update(lambda rank: rank.bytes("send", "tensor")) / KIB,
    "Start: host messages": lambda of: of.start.count("send", "host"),
    "Start: host KiB": lambda of: of.start.bytes("send", "host") / KIB,
    "Start: files opened": lambda of: of.start.objects("open", "file"),
    "Start: KiB read": lambda of: of.start.bytes("read", "file") / KIB,
    "Start: KiB read of the model": lambda of: of.start.bytes("read", "model") / KIB,
    "Start: KiB written to the checkpoint": lambda of: of.start.bytes("write", "checkpoint") / KIB,
    "Resume: host messages": lambda of: of.resume.count("send", "host"),
    "Resume: host KiB": lambda of: of.resume.bytes("send", "host") / KIB,
    "Resume: files opened": lambda of: of.resume.objects("open", "file"),
    "Resume: files read of the checkpoint": lambda of: of.resume.objects("read", "checkpoint"),
    "Resume: files read of the saved base": lambda of: of.resume.objects("read", "saved base"),
    "Resume: KiB read": lambda of: of.resume.bytes("read", "file") / KIB,
    "Resume: KiB read of the checkpoint": lambda of: of.resume.bytes("read", "checkpoint") / KIB,
}


def saving_seconds(ranks: list[Launches]) -> float:
    """From the first rank file's creation until the folder is renamed, after which its parent is synced."""
    opens = [call.time for of in ranks for call in of.start.calls("open", "checkpoint")]
    synced = (
        call.time for call in ranks[0].start.calls("open", "other") if call.object.endswith("/checkpoints")
    )
    return max(synced) - min(opens)


def resuming_seconds(ranks: list[Launches]) -> float:
    """From the first read of the manifest to the last of a rank file. The base is loaded in between."""
    reads = [call for of in ranks for call in of.resume.calls("read", "checkpoint")]
    return max(call.time for call in reads if call.object.endswith(".h5")) - min(call.time for call in reads)


def measure(job: Job, size: int) -> list[Launches]:
    start, resume = many_ranks.train_and_resume(job, size)
    shutil.rmtree(job.output)
    steps = many_ranks.STOP + MORE_UPDATES
    longer = many_ranks.count_training(
        job, size, [f"train.stop_after_steps={steps}", f"train.max_steps={steps + 1}"]
    )
    idle = count_calls([PROGRAM.parent / "tests/dist_scenario", "dawdle", 0, "host"], size, job.folder)
    return [Launches(*each) for each in zip(start, resume, longer, idle, strict=True)]


def cell(figures: list[float]) -> str:
    return " / ".join(
        f"{x:,.0f}" if x >= 10 or x == int(x) else f"{x:.1f}" for x in (figures[0], max(figures[1:]))
    )


def main() -> None:
    sizes = [int(word) for word in sys.argv[1:]] or [4, 16, 64]
    if min(sizes) < 2:
        sys.exit("A job of one rank sends no messages: give numbers from 2 on.")
    with tempfile.TemporaryDirectory() as scratch:
        job = many_ranks.make_job(Path(scratch))
        columns = [measure(job, size) for size in sizes]
    rows = [["Rank 0 / the worst other rank", *(f"{size} ranks" for size in sizes)]]
    rows += [[name, *(cell([row(of) for of in ranks]) for ranks in columns)] for name, row in ROWS.items()]
    for name, seconds in (("Seconds to save", saving_seconds), ("Seconds to resume", resuming_seconds)):
        rows.append([name, *(f"{seconds(ranks):.2f}" for ranks in columns)])
    lines = [f"| {' | '.join(words)} |" for words in rows]
    print(lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n")


if __name__ == "__main__":
    main()
