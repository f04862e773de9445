"""The time of one pair, and of each of its stages."""

import cProfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from gamma_hloc.benchmarks.timing.baselines import measure_convolution_gflops, measure_min_seconds
from gamma_hloc.kernels.scan import scan_reference, selective_scan
from gamma_hloc.matching import passes, preprocessing, refinement, verification, views
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.search import proposals
from gamma_hloc.network.coarse import match_cells
from gamma_hloc.network.consensus import ConsensusMamba
from gamma_hloc.network.expectation import encode_expected_positions
from gamma_hloc.network.joint import JointMamba
from gamma_hloc.utils.devices import choose_dtype

_STAGES: dict[str, list[Any]] = {
    "decode": [preprocessing.load_image],
    "describe": [views.extract_view_features],
    "search": [proposals.propose_hypotheses],
    "joint": [JointMamba.forward, ConsensusMamba.match_putative],
    "expect": [encode_expected_positions],
    "coarse": [match_cells],
    "fine": [passes.run_fine_pass],
    "refine": [refinement.refine_matches],
    "verify": [
        verification.filter_by_local_affine,
        verification.weight_by_neighbor_confidence,
        verification.estimate_fundamental_matrix,
    ],
}


def _profile_stages(matcher: Matcher, pair: tuple[Path, Path]) -> dict[str, float]:
    """Return milliseconds per stage. On CUDA, kernel time counts towards the stage that next synchronizes."""
    with cProfile.Profile() as profile:
        matcher(*pair)
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    for entry in profile.getstats():  # the search's coarse matching and verification count as search
        for call in entry.calls or () if entry.code is proposals.propose_hypotheses.__code__ else ():
            seconds[call.code] -= call.totaltime
    return {
        name: 1000 * sum(seconds.get(function.__code__, 0) for function in functions)
        for name, functions in _STAGES.items()
    }


def _time_network(matcher: Matcher, pair: tuple[Path, Path], device: torch.device) -> float:
    """Time what is timed for the LoFTRs: from two image tensors on the device to one pass's matches."""
    network = matcher.network
    images = [
        views.render_view(features.image, features.view.geometry, device) for features in map(matcher.describe, pair)
    ]

    def run_network() -> None:
        features0, features1 = map(network.extract_features, images)
        network(features0, features1)

    with matcher.inference_context():
        return measure_min_seconds(run_network, device)


def time_conf(
    conf: str, pair: tuple[Path, Path], device_name: str, options: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Time one pair from its files, with nothing cached except the compiled kernels."""
    matcher = Matcher(conf, device=device_name, **options)
    device = matcher.device
    dtype = choose_dtype(matcher.config.precision, device)
    seconds = measure_min_seconds(lambda: matcher(*pair), device)
    stages = _profile_stages(matcher, pair)
    reference = Matcher(
        conf, device=device_name, **{**options, "int8": False}
    )  # the counter does not support int8 operators
    with FlopCounterMode(display=False) as counter:
        matches = reference(*pair)
    int8 = matcher.network.int8 and device.type == "cpu"
    gflop, rate = counter.get_total_flops() / 1e9, measure_convolution_gflops(dtype, device)
    return {
        "speed": {
            "pair_s": seconds,
            "network_s": _time_network(matcher, pair, device),
            "precision": str(dtype).removeprefix("torch.") + "+int8" * int8,
        },
        "stages": stages,
        "rate": {
            "matches": len(matches),
            "gflop": gflop,
            "gflop/s": gflop / seconds,
            "convolution": rate,
            "share_%": 100 * gflop / seconds / rate,
        },
    }


def check_cuda(pair: tuple[Path, Path], device_name: str, options: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return each CUDA path's difference from its reference implementation, and its time."""
    device = torch.device(device_name if device_name != "auto" else "cuda")
    u, step, b, c = (torch.rand(2, 512, width, device=device, requires_grad=True) for width in (256, 256, 16, 16))
    inputs = u, step, (-torch.rand(256, 16, device=device)).requires_grad_(), b, c

    def run_scan(scan: Any) -> list[torch.Tensor]:
        y = scan(*inputs)
        return [y, *torch.autograd.grad(y.square().sum(), inputs)]

    difference = max(
        float((a - b).abs().max() / b.abs().max())
        for a, b in zip(run_scan(selective_scan), run_scan(scan_reference), strict=True)
    )
    rows = {
        "scan, forward and backward": {
            "difference": difference,
            "seconds": measure_min_seconds(lambda: run_scan(selective_scan), device),
        }
    }
    reference = Matcher(device="cpu", **{**options, "precision": "float32"})(*pair)
    for precision in ("float32", "bfloat16", "float16"):
        matcher = Matcher(device=device, **{**options, "precision": precision})
        _, expected = reference.swap_images().transfer_points((matches := matcher(*pair)).xy1, 4)
        median_error = torch.from_numpy(
            abs(matches.swap_images().transfer_points(expected.xy0, 0.01)[1].xy1 - expected.xy1)
        ).median()
        rows[f"matches, {precision}"] = {
            "difference": float(median_error),
            "seconds": measure_min_seconds(partial(matcher, *pair), device),
        }
    return rows
