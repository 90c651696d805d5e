"""The machine under test: its GPU, and commands that run on it within a shared time limit."""

import contextlib
import ctypes
import math
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

NO_GPU = 77  # an exit status
NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
COMPUTE_MODE, CAPABILITY_MAJOR, CAPABILITY_MINOR = 20, 75, 76  # CUdevice_attribute
GRACE_SECONDS = 5


class Skipped(Exception):
    """The machine lacks what a check needs, or the time is spent."""


class Failed(Exception):
    pass


class TooSlow(Failed):
    pass


@dataclass(frozen=True)
class Gpu:
    name: str
    count: int
    capability: int
    memory_bytes: int
    exclusive: bool = False  # it admits one process at a time

    def checks_at_once(self):
        """The kernels' check takes up to 10 GiB and the others 2. They take turns, so more gain little."""
        return 1 if self.exclusive else max(1, min(6, 1 + (self.memory_bytes // 2**30 - 10) // 2))


def usable_cores():
    """Those of the affinity mask, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def find_gpu():
    """The first GPU, from the driver itself. None without a driver or a device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if Path("/dev/nvidiactl").exists():
            raise Failed("there is a GPU, but libcuda.so.1 is not on the library path") from None
        return None
    status = driver.cuInit(0)
    if status == NO_DEVICE or (status != 0 and not Path("/dev/nvidiactl").exists()):
        return None
    count, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    mode, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        status
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDeviceGetName(name, len(name), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(mode), COMPUTE_MODE, 0)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    )
    if status != 0:
        raise Failed(f"there is a GPU, but its driver answers with CUDA error {status}")
    return Gpu(
        name.value.decode(), count.value, 10 * major.value + minor.value, memory.value, mode.value != 0
    )


@dataclass
class Machine:
    programs: Path
    scratch: Path
    deadline: float  # of time.monotonic()
    gpu: Gpu | None = None
    log: Path = Path(os.devnull)  # each check has a copy of the machine, with a log of its own
    stopping: threading.Event = field(default_factory=threading.Event)  # ends every command

    def require_gpu(self, compute="fp32"):
        if self.gpu is None:
            raise Skipped("no GPU")
        needed = {"bf16": 80, "fp8": 89}.get(compute, 75)
        if self.gpu.capability < needed:
            raise Skipped(f"{compute} needs compute capability {needed / 10}")
        return self.gpu

    def require_room(self, entry):
        """For an entry of the benchmark."""
        gpu, shape = self.require_gpu(entry.compute), entry.work.shape
        weights = 2 * sum(size[0] * size[-1] for size in shape.tensors().values() if len(size) == 2)
        if gpu.count < entry.ranks:
            raise Skipped(f"it needs {entry.ranks} GPUs")
        if gpu.memory_bytes < 1.4 * weights:
            raise Skipped(f"{shape.name} does not fit this GPU")
        if not (self.scratch / shape.name).exists() and shutil.disk_usage(self.scratch).free < 1.2 * weights:
            raise Skipped(f"it needs {1.2 * weights / 1e9:.0f} GB of disk: set TMPDIR")

    def run(self, command, limit, ranks=1, env=None, statuses=(0,)):
        """Returns the exit status, which must be among `statuses`. The output goes to the log."""
        limit = min(limit, self.deadline - time.monotonic() - GRACE_SECONDS)
        if limit < 1:
            raise Skipped("out of time: give more --seconds")
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks > 1 else []
        words = [str(word) for word in [*launcher, *command]]
        shares = self.gpu is not None and self.gpu.count < ranks
        env = ({"UPCAST_SHARE_GPU": "1"} if shares else {}) | (env or {})
        if ranks > 1:  # two mpiruns that start together race to make Open MPI's session folder
            env["OMPI_MCA_orte_tmpdir_base"] = tempfile.mkdtemp(dir=self.scratch)
        with self.log.open("a") as log:
            print("$", *words, file=log, flush=True)
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | env,
                start_new_session=True,
            )
        try:
            end = time.monotonic() + limit
            while (status := process.poll()) is None:
                if self.stopping.wait(0.02):
                    raise Skipped("interrupted")
                if time.monotonic() > end:
                    raise TooSlow(f"still running after {limit:.0f} s")
        finally:
            _end(process)
        if status not in statuses:
            raise Failed(f"exit status {status}")
        return status


def _end(process):
    """Asks first, so that mpirun takes its ranks with it."""
    if process.poll() is not None:
        return
    os.killpg(process.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
