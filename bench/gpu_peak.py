"""Prints the GPU's name, and the speed that large matrix products sustain on it, as JSON."""

import json
import time
from collections.abc import Callable

import torch

SIDE = 8192
REPEATS = 300  # long enough for the clocks to settle under load


def gflops(product: Callable[[], torch.Tensor]) -> float:
    product()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(REPEATS):
        product()
    torch.cuda.synchronize()
    return REPEATS * 2 * SIDE**3 / (time.perf_counter() - began) / 1e9


def main() -> None:
    a, b = torch.randn(2, SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    capability = torch.cuda.get_device_capability()
    peak = {"name": torch.cuda.get_device_name(), "gpus": torch.cuda.device_count()}
    if capability >= (8, 0):
        peak["bf16_gflops"] = gflops(lambda: a @ b.T)
    if capability >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        peak["fp8_gflops"] = gflops(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16))
    print(json.dumps(peak))


if __name__ == "__main__":
    main()
