"""The time per pair of LoFTR and Efficient LoFTR in their fastest configuration, and the machine's convolution rate."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import kornia.feature
import torch
from torch import nn

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.utils.devices import choose_device, choose_dtype, make_autocast
from gamma_hloc.utils.settings import require

_CUDA_BATCH_SIZES = 1, 2, 4, 8, 16, 32


def measure_min_seconds(function: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """Return the minimum over `repeats` runs after a warm-up run; on a GPU, over five times as many."""
    durations = []
    for _ in range(repeats * (1 if device.type == "cpu" else 5) + 1):
        start_time = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return min(durations[1:])


def check_baselines(names: Sequence[str]) -> None:
    require(
        "eloftr" not in names or hasattr(kornia.feature, "EfficientLoFTR"),
        f"--peers eloftr needs kornia>=0.10, but {kornia.__version__} is installed",
    )


def _create_network(name: str) -> nn.Module:
    """Random weights cost the same up to the fine stage, and less there, since they produce almost no matches."""
    if name == "loftr":
        return kornia.feature.LoFTR(None).eval()
    from kornia.feature.efficient_loftr.efficient_loftr import reparameter

    return reparameter(kornia.feature.EfficientLoFTR(None).eval())


def time_configurations(
    network: nn.Module,
    size: ImageSize,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    batch_sizes: Sequence[int],
    repeats: int,
) -> dict[tuple[torch.dtype, int], float]:
    """Return the seconds per pair for each dtype and each of the ascending `batch_sizes` that fits in memory."""
    seconds = {}
    for dtype in dtypes:
        with torch.inference_mode(), make_autocast(dtype, device), suppress(torch.OutOfMemoryError):
            for batch_size in batch_sizes:
                inputs = {
                    f"image{i}": torch.rand(batch_size, 1, size.height, size.width, device=device) for i in (0, 1)
                }
                seconds[dtype, batch_size] = measure_min_seconds(partial(network, inputs), device, repeats) / batch_size
    return seconds


def time_baseline(name: str, size: ImageSize, device_name: str) -> dict[str, Any]:
    """Time the network alone, channels-last: on one pair, and in a job with its best batch size and precision."""
    device = choose_device(device_name)
    torch.backends.cudnn.benchmark = True  # this runs in a process of its own, on one input size
    network = _create_network(name).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    size, is_cuda = ImageSize(*(side // 32 * 32 for side in size)), device.type == "cuda"
    dtypes = list({torch.float32, choose_dtype("auto", device), *([torch.float16] if is_cuda else [])})
    batch_sizes, repeats = _CUDA_BATCH_SIZES if is_cuda else (1,), 1 if name == "loftr" else 3
    seconds = time_configurations(network, size, device, dtypes, batch_sizes, repeats)
    require(bool(seconds), f"{name} runs out of memory on one pair of {size.width} x {size.height} images")
    pair_seconds = min(value for (_, batch_size), value in seconds.items() if batch_size == 1)
    dtype, batch_size = min(seconds, key=seconds.__getitem__)
    return {
        "in_job_s": seconds[dtype, batch_size],
        "pair_s": pair_seconds,
        "network_s": pair_seconds,
        "precision": str(dtype).removeprefix("torch."),
        "batch": batch_size,
        "input": f"{size.width}x{size.height}",
    }


def measure_convolution_gflops(dtype: torch.dtype, device: torch.device) -> float:
    layer = nn.Conv2d(128, 128, 3, padding=1).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    maps = torch.rand(4 if device.type == "cpu" else 64, 128, 104, 104, device=device, dtype=dtype)
    maps = maps.contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        return 2 * 9 * 128 * maps.numel() / measure_min_seconds(lambda: layer(maps), device, 5) / 1e9
