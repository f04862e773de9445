"""Selects the tracks that the mapper needs: a few hundred long ones an image, spread over the image."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gamma_hloc.sfm.view_graph import ViewGraph, sample_evenly

_TRACKS_PER_IMAGE = 250
_MIN_MATCHES_PER_PAIR = 50  # so that every pair stays an edge, and can register an image
_GRID_SIZE = 10  # cells along each side of an image


def label_tracks(graph: ViewGraph) -> dict[str, np.ndarray]:
    """Return a track id for each keypoint: its connected component in the graph of inlier matches."""
    offsets = np.cumsum([0, *(len(graph.keypoints[name]) for name in graph.image_ids)])
    parents = np.arange(offsets[-1])
    track_ids = dict(zip(graph.image_ids, np.split(parents, offsets[1:-1]), strict=True))  # views of `parents`
    has_changed = True
    while has_changed:
        has_changed = False
        for (name0, name1), matches in graph.inliers.items():
            ids0, ids1 = parents[track_ids[name0][matches[:, 0]]], parents[track_ids[name1][matches[:, 1]]]
            if (ids0 != ids1).any():
                np.minimum.at(parents, np.maximum(ids0, ids1), np.minimum(ids0, ids1))
                has_changed = True
        while not np.array_equal(grandparents := parents[parents], parents):
            parents[:] = grandparents
    return track_ids


def subsample_tracks(graph: ViewGraph, complete_images: Collection[str] = ()) -> ViewGraph:
    """Return `graph` with the matches of selected tracks only. All tracks of `complete_images` are selected."""
    track_ids = label_tracks(graph)
    all_ids = np.concatenate(list(track_ids.values()))
    lengths = np.bincount(all_ids)
    is_selected = np.zeros(len(lengths), bool)
    for name, ids in track_ids.items():
        camera, is_matched = graph.cameras[name], lengths[ids] > 1
        ids, xy = ids[is_matched], graph.keypoints[name][is_matched]
        cells = (xy * _GRID_SIZE // (camera.width, camera.height)) @ (1, _GRID_SIZE)
        order = np.lexsort((-lengths[ids], ~is_selected[ids], cells))
        ids, cells = ids[order], cells[order]
        ranks_in_cell = np.arange(len(ids)) - np.searchsorted(cells, cells)
        order = np.lexsort((-lengths[ids], ~is_selected[ids], ranks_in_cell))
        is_selected[ids[order[: None if name in complete_images else _TRACKS_PER_IMAGE]]] = True
    for (name0, _), matches in sorted(graph.inliers.items(), key=lambda item: len(item[1])):
        ids = track_ids[name0][matches[:, 0]]
        missing_count = _MIN_MATCHES_PER_PAIR - is_selected[ids].sum()
        if missing_count > 0:
            is_selected[sample_evenly(ids[~is_selected[ids]], missing_count)] = True
    inliers = {pair: matches[is_selected[track_ids[pair[0]][matches[:, 0]]]] for pair, matches in graph.inliers.items()}
    return replace(graph, inliers=inliers)
