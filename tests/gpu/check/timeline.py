"""Where an update's time goes, from a timeline that recorder.cpp wrote."""

import re
from collections import Counter
from dataclasses import dataclass

from machine import Failed

NAMESPACES = re.compile(r"\(anonymous namespace\)::|upcast::kernels::cuda::|at::native::|c10::|std::|^void ")
# A shorter gap is the GPU's own pause between dependent kernels. In a longer one it waited for the host.
LONG_GAP_NS = 20_000


@dataclass(frozen=True)
class Cost:
    name: str
    milliseconds: float
    count: float


@dataclass(frozen=True)
class Profile:
    """Means for one update, which lasts from its start to the start of the next."""

    updates: int
    milliseconds: float
    launches: float  # of kernels
    transfers: float  # copies and memsets
    idle_share: float  # with nothing running on any stream
    long_gap_share: float  # the part of that in gaps over LONG_GAP_NS
    costs: list[Cost]  # the largest first. Streams overlap, so they may add up to more than the update


def short_name(name):
    """Without its parameters and the usual namespaces. Template arguments stay: they tell kernels apart."""
    name, depth = NAMESPACES.sub("", name), 0
    if name.endswith(")"):
        for position in reversed(range(len(name))):
            depth += {")": 1, "(": -1}.get(name[position], 0)
            if depth == 0:
                return name[:position]
    return name


def _read(path):
    starts, work = [], []
    for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
        try:
            kind, start, end, name = line.split("\t", 3)
            start, end = int(start), int(end)
        except ValueError:
            raise Failed(f"line {number} of {path} is damaged") from None
        if kind == "error":
            raise Failed(f"the GPU could not be recorded: {name}")
        if kind == "update":
            starts.append(start)
        else:
            work.append((start, end, kind, name))
    return sorted(starts), sorted(work)


def _gaps(work, begin, finish):
    reached = begin
    for start, end, _, _ in [*work, (finish, finish, "", "")]:
        if min(start, finish) > reached:
            yield min(start, finish) - reached
        reached = max(reached, end)


def analyse(path, warm_up):
    """Of the updates after the first `warm_up`, but for the last, whose end is not marked."""
    starts, work = _read(path)
    updates = len(starts) - warm_up - 1
    if updates < 1:
        raise Failed(f"{path} has {len(starts)} updates, and a profile needs {warm_up + 2}")
    begin, finish = starts[warm_up], starts[-1]
    nanoseconds, counts, kinds = Counter(), Counter(), Counter()
    for start, end, kind, name in work:
        if begin <= start < finish:
            short = short_name(name)
            nanoseconds[short] += end - start
            counts[short] += 1
            kinds[kind] += 1
    if not kinds["kernel"]:
        raise Failed(f"{path} has no kernel within its updates")
    gaps = list(_gaps(work, begin, finish))
    return Profile(
        updates=updates,
        milliseconds=(finish - begin) / 1e6 / updates,
        launches=kinds["kernel"] / updates,
        transfers=(kinds["copy"] + kinds["fill"]) / updates,
        idle_share=sum(gaps) / (finish - begin),
        long_gap_share=sum(gap for gap in gaps if gap > LONG_GAP_NS) / (finish - begin),
        costs=[
            Cost(name, ns / 1e6 / updates, counts[name] / updates) for name, ns in nanoseconds.most_common()
        ],
    )


def report(profile, most=30):
    costs, rest = profile.costs[:most], profile.costs[most:]
    if rest:
        totals = sum(cost.milliseconds for cost in rest), sum(cost.count for cost in rest)
        costs = [*costs, Cost(f"{len(rest)} others", *totals)]
    lines = [
        f"An update takes {profile.milliseconds:.1f} ms (the mean of {profile.updates}), "
        f"with {profile.launches:.0f} launches and {profile.transfers:.0f} copies or memsets.",
        f"The GPU is idle for {profile.idle_share:.1%} of it, "
        f"and for {profile.long_gap_share:.1%} in gaps over {LONG_GAP_NS // 1000} us.",
        f"{'ms':>9} {'share':>6} {'count':>7} {'us each':>9}  kernel",
    ]
    for cost in costs:
        share, each = cost.milliseconds / profile.milliseconds, 1000 * cost.milliseconds / cost.count
        lines.append(
            f"{cost.milliseconds:9.2f} {share:6.1%} {cost.count:7.0f} {each:9.1f}  {cost.name[:140]}"
        )
    return "\n".join(lines)
