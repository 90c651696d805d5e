"""Runs checks side by side, as many as the cores and the GPU have room for."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

from machine import Machine


@dataclass(frozen=True)
class Check:
    name: str
    on_gpu: bool
    run: Callable[[Machine], str]  # returns a remark, or raises Failed or Skipped
    cores: int = 1  # a check that wants more than there are runs alone
    after: str | None = None  # an earlier check, whose output this one reads
    alone: bool = False  # after all earlier checks, and before all later ones


def _next_check(waiting, running, cores, gpu_checks):
    """The first that may start. One that lacks only cores keeps its place, or small ones would starve it."""
    if any(check.alone for check in running):
        return None
    unfinished = {check.name for check in [*waiting, *running]}
    for check in waiting:
        if check.alone:
            return check if check is waiting[0] and not running else None
        if check.after in unfinished or (
            check.on_gpu and sum(other.on_gpu for other in running) >= gpu_checks
        ):
            continue
        return check if not running or check.cores + sum(other.cores for other in running) <= cores else None
    return None


def side_by_side(checks, perform, cores, gpu_checks, stopping):
    """Yields each check with perform(check) as it ends. Sets the event `stopping` if it is cut short."""
    waiting, running = list(checks), {}
    with ThreadPoolExecutor(cores) as pool:
        try:
            while waiting or running:
                while check := _next_check(waiting, running.values(), cores, gpu_checks):
                    waiting.remove(check)
                    running[pool.submit(perform, check)] = check
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        except BaseException:
            stopping.set()
            raise
