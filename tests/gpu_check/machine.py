"""The machine under test: its GPU, and commands that run on it within a shared time limit."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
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
    name = ctypes.create_string_buffer(256)
    status = (
        status
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDeviceGetName(name, len(name), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, 0)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    )
    if status != 0:
        raise Failed(f"there is a GPU, but its driver answers with CUDA error {status}")
    return Gpu(name.value.decode(), count.value, 10 * major.value + minor.value, memory.value)


@dataclass
class Machine:
    programs: Path
    scratch: Path
    deadline: float  # of time.monotonic()
    gpu: Gpu | None = None
    log: Path = Path(os.devnull)  # of the check in progress

    def require_gpu(self, compute="fp32"):
        if self.gpu is None:
            raise Skipped("no GPU")
        needed = {"bf16": 80, "fp8": 89}.get(compute, 75)
        if self.gpu.capability < needed:
            raise Skipped(f"{compute} needs compute capability {needed / 10}")
        return self.gpu

    def run(self, command, limit, ranks=1, env=None, statuses=(0,)):
        """Returns the exit status, which must be among `statuses`. The output goes to the log."""
        limit = min(limit, self.deadline - time.monotonic() - GRACE_SECONDS)
        if limit < 1:
            raise Skipped("out of time: give more --seconds")
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks > 1 else []
        words = [str(word) for word in [*launcher, *command]]
        shares = self.gpu is not None and self.gpu.count < ranks
        with self.log.open("a") as log:
            print("$", *words, file=log, flush=True)
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | ({"UPCAST_SHARE_GPU": "1"} if shares else {}) | (env or {}),
                start_new_session=True,
            )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            raise TooSlow(f"still running after {limit:.0f} s") from None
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
