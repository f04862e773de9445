"""Photometric refinement of matches on the full-resolution images."""

from typing import NamedTuple

import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.align import align_patches, compute_affine_scale
from gamma_hloc.matching.preprocessing import PreprocessedImage

ALIGNED_CONFIDENCE = 0.25  # only photometrically aligned matches have a higher confidence
REFERENCE_ALIGNMENT_ERROR = 0.2  # the standard error at which the alignment's confidence term is halved
_MIN_CORRELATION = 0.6
_MAX_SHIFT = 4.5  # in patch samples
_SAMPLE_SPACING = 0.55  # between samples, in pixels of the network's view


class AlignedMatches(NamedTuple):
    matches: Matches  # xy1 is updated where the alignment converged
    correlation: np.ndarray
    error: np.ndarray  # the standard error in patch samples; infinite where the alignment failed
    valid: np.ndarray  # whether xy1 is inside image 1 and not masked


def align_matches(
    initial: Matches, image0: PreprocessedImage, image1: PreprocessedImage, spacing: np.ndarray, patch_size: int = 16
) -> AlignedMatches:
    """Move `xy1` to align image 1 with the patch at `xy0`, which has `patch_size` samples a side, `spacing` apart."""
    alignment = align_patches(
        image0.pyramid, image1.pyramid, initial.xy0, initial.xy1, initial.affine, spacing, patch_size
    )
    shift = np.linalg.norm(alignment.xy - initial.xy1, axis=1) / (spacing * compute_affine_scale(initial.affine))
    converged = (alignment.correlation > _MIN_CORRELATION) & (shift < _MAX_SHIFT)
    converged &= image0.size.contains(initial.xy0, 3) & image1.size.contains(alignment.xy, 3)
    xy1, affine = (
        np.where(converged[:, None], alignment.xy, initial.xy1),
        np.where(converged[:, None, None], alignment.affine, initial.affine),
    )
    matches = Matches(initial.xy0, xy1, initial.confidence, affine)
    return AlignedMatches(
        matches, alignment.correlation, np.where(converged, alignment.error, np.inf), image1.is_valid(xy1)
    )


def refine_matches(
    matches: Matches, image0: PreprocessedImage, image1: PreprocessedImage, pixel_scale0: float
) -> Matches:
    """Refine `xy0`, and weight the confidence by the alignment error. `pixel_scale0` is that of image 0's view."""
    swapped = matches.swap_images()
    alignment = align_matches(
        swapped,
        image1,
        image0,
        np.maximum(max(1, _SAMPLE_SPACING * pixel_scale0) / compute_affine_scale(swapped.affine), 1),
    )
    confidence = (
        swapped.confidence
        * (ALIGNED_CONFIDENCE + (1 - ALIGNED_CONFIDENCE) / (1 + (alignment.error / REFERENCE_ALIGNMENT_ERROR) ** 2))
    ).astype(np.float32)
    return Matches(alignment.matches.xy0, alignment.matches.xy1, confidence, alignment.matches.affine).swap_images()
