"""A cap on memory, for work whose cost nothing shows beforehand."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """Within it, taking more than that raises MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    allowed = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize() + more_bytes
    if before[0] == resource.RLIM_INFINITY or allowed < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (allowed, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
