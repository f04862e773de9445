"""The progress outputs of a training run: `log.jsonl`, `curves.png` and `matches.png`."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.training.batches import Batch
from gamma_hloc.visualization.matches import draw_matches

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, directory: Path, step: int) -> None:
        """Discard the rows after `step`, which an interrupted run logged after its last checkpoint."""
        self.directory, self.log_path = directory, directory / "log.jsonl"
        lines = self.log_path.read_text().splitlines(keepends=True) if self.log_path.exists() else []
        self.rows = [row for row in (json.loads(line) for line in lines if line.endswith("\n")) if row["step"] <= step]
        self.log_path.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def record(self, step: int, split: str, results: Iterable[Mapping[str, Tensor]]) -> None:
        columns = defaultdict(list)
        for result in results:
            for name, value in result.items():
                columns[name].append(value)
        means = {name: round(torch.stack(values).mean().item(), 4) for name, values in columns.items()}
        self.rows.append({"step": step, "split": split, **means})
        with self.log_path.open("a") as file:
            print(json.dumps(self.rows[-1]), file=file)
        logger.info("step %d, %s: loss %.3f, accuracy %.3f", step, split, means["loss"], means["accuracy"])

    def draw(self, network: GamMa, batches: Iterable[Batch]) -> None:
        figure = Figure((12, 3.5), layout="constrained")
        for axes, name in zip(figure.subplots(1, 3), ("loss", "accuracy", "within_1px"), strict=True):
            for split in dict.fromkeys(row["split"] for row in self.rows):
                axes.plot(
                    *zip(*((row["step"], row[name]) for row in self.rows if row["split"] == split), strict=True),
                    label=split,
                )
            axes.set(title=name, xlabel="step")
        figure.axes[0].legend()
        figure.savefig(self.directory / "curves.png")
        rows = [_draw_first_pair(network, batch) for batch in batches]
        Image.fromarray(np.vstack(rows)).save(self.directory / "matches.png")


def _draw_first_pair(network: GamMa, batch: Batch) -> np.ndarray:
    images = batch.images[:: len(batch.flow)]
    output = network(*network.extract_features(images).split_pair())
    keep = output.is_mutual & (output.confidence > 0.5)
    matches = Matches.from_points(*(x[keep].cpu().numpy() for x in (output.xy0, output.xy1, output.confidence)))
    return np.asarray(draw_matches(images[0], images[1], matches, height=320))
