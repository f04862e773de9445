"""The local descriptors that retrieval aggregates."""

import numpy as np

from gamma_hloc.matching.coarse_views import ViewTransform, extract_coarse_view
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import PreprocessedImage

# The descriptors are not rotation invariant, so a query is described in each of these rotations, in degrees.
QUERY_ROTATIONS = 0, 90, 180, 270
_VIEW_SCALE = 0.48  # a long side of 400 pixels


def extract_local_descriptors(matcher: Matcher, image: PreprocessedImage, rotation: float = 0) -> np.ndarray:
    """Return (N, C) unit descriptors of the best unmasked coarse cells in a small view of `image`."""
    with matcher.inference_context():
        view = extract_coarse_view(matcher.network, image, ViewTransform(_VIEW_SCALE, rotation))
    return normalize_rows(view.descriptors.float().cpu().numpy())


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
