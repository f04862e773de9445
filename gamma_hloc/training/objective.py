"""The training objective: one batch through the network, to named loss terms and metrics."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.geometry.projective import sample_image
from gamma_hloc.network.config import COARSE_STRIDE, FINE_STRIDE
from gamma_hloc.network.fine import round_to_fine_cell
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.layers import gather_tokens, make_grid
from gamma_hloc.training import losses
from gamma_hloc.training.batches import Batch
from gamma_hloc.training.config import LossConfig
from gamma_hloc.utils.devices import make_autocast

_CONFIDENCE_THRESHOLD = 2.0  # pixels; the confidence is trained as the probability of an error below this


def _sample_flow(flow_bhw2: Tensor, xy_bm2: Tensor) -> Tensor:
    """Interpolate the flow at pixels of image 0. The result is NaN next to an unknown cell."""
    return sample_image(flow_bhw2.permute(0, 3, 1, 2), xy_bm2[:, None] / FINE_STRIDE)[:, :, 0].mT


class Objective(nn.Module):
    def __init__(self, network: GamMa, config: LossConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.config, self.dtype = network, config, dtype

    def forward(self, batch: Batch, seed: int) -> dict[str, Tensor]:
        """`loss` is the weighted total. `accuracy` is the fraction of visible cells with a correct coarse match."""
        network, config, device = self.network, self.config, batch.flow.device
        focal, side, window = config.kind == "focal", batch.images.shape[-1] // COARSE_STRIDE, network.config.window
        generator = torch.Generator(device).manual_seed(seed)
        stride = COARSE_STRIDE // FINE_STRIDE
        target = batch.flow[:, ::stride, ::stride].flatten(1, 2)
        visible, images0 = target[..., 0].isfinite(), batch.images[: len(target)]

        with make_autocast(self.dtype, device):
            features = network.extract_features(batch.images)
            features0, features1 = features.split_pair()
            points = network.points(images0, features0.fine)
            fused0, fused1, putative = network.match_coarse(features0, features1)
            coarse, coarse_xy1 = losses.coarse_loss(fused0.descriptors, fused1.descriptors, target, side, focal)
            single0, single1 = network.compute_descriptors(features.coarse).chunk(2)
            single, single_xy1 = losses.coarse_loss(single0, single1, target, side, focal)

            # The fine stage trains on visible cells, mostly strong corners, with a jitter like that of a coarse match.
            score_noise = torch.rand(visible.shape, generator=generator, device=device)
            priority = points.strength[:, : side**2] + 8 * score_noise + 99 * visible
            cells = priority.topk(min(config.fine_matches, side**2)).indices
            xy0 = gather_tokens(points.xy, cells)
            jitter = 2 * torch.rand(xy0.shape, generator=generator, device=device) - 1
            initial_xy1 = _sample_flow(batch.flow, xy0).nan_to_num() + jitter * FINE_STRIDE * (window // 2 - 0.75)
            # One in three starts from the predicted coarse match, so that the confidence head also sees wrong matches.
            displacement = coarse_xy1 - COARSE_STRIDE * make_grid(side, side, device)
            is_predicted = torch.arange(cells.shape[1], device=device) % 3 == 0
            initial_xy1 = (xy0 + gather_tokens(displacement, cells)).where(is_predicted[:, None], initial_xy1)
            fine = network.match_fine(fused0, fused1, xy0, initial_xy1)

        center0, center1 = (round_to_fine_cell(xy) * FINE_STRIDE for xy in (xy0, initial_xy1))
        offset = _sample_flow(batch.flow, center0) - center1
        true_xy1 = _sample_flow(batch.flow, fine.xy0.detach())
        known = true_xy1[..., 0].isfinite()
        exact = known & batch.exact[:, None]
        true_xy1 = true_xy1.nan_to_num() + fine.xy0 - fine.xy0.detach()
        subpixel = losses.subpixel_loss(fine.xy0, fine.xy1, true_xy1, exact, batch.inverse_intrinsics, batch.essential)
        terms = {
            "coarse": coarse,
            "fine": losses.fine_loss(
                fine.log_probability, offset.nan_to_num(), offset[..., 0].isfinite(), window, focal
            ),
            "subpixel": config.subpixel * subpixel,
            "single": config.single * single,
        }
        correct, single_correct = ((xy - target).norm(dim=-1) < COARSE_STRIDE for xy in (coarse_xy1, single_xy1))
        error = (fine.xy1 - true_xy1).detach().norm(dim=-1)
        if network.config.anchored:
            is_inlier = error < torch.where(batch.exact[:, None], _CONFIDENCE_THRESHOLD, 1.5 * _CONFIDENCE_THRESHOLD)
            cross_entropy = F.binary_cross_entropy(fine.confidence, is_inlier.float(), reduction="none")
            terms["confidence"] = config.confidence * losses.masked_mean(cross_entropy, known)
        if network.config.anchored and config.canny:
            terms["canny"] = config.canny * losses.canny_loss(points.logits, losses.canny_edges(images0), visible)
        if putative:
            terms["consensus"] = losses.consensus_loss(putative, target, batch.exact, side)
        if network.index:
            # The index network learns to predict which cells match correctly. This also supervises dropped cells.
            cross_entropy = F.binary_cross_entropy_with_logits(2 * features0.scores, correct.float(), reduction="none")
            terms["index"] = config.index * losses.masked_mean(cross_entropy, visible)
        return {
            "loss": torch.stack(list(terms.values())).sum(),
            **terms,
            "accuracy": losses.masked_mean(correct.float(), visible),
            "accuracy_alone": losses.masked_mean(single_correct.float(), visible),
            "within_1px": losses.masked_mean((error < 1).float(), exact & ~is_predicted),
        }
