import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import Matches
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize

sizes = st.builds(ImageSize, st.integers(1, 5000), st.integers(1, 5000))


@given(sizes, sizes)
def test_resizing_maps_outer_corners_to_outer_corners(source, target):
    np.testing.assert_allclose(
        coordinates.transform_points(coordinates.make_resize_matrix(source, target), source.corners()),
        target.corners(),
        atol=1e-2,
    )


@given(st.integers(0, 9999))
def test_transformed_matches_transfer_points_like_the_homographies(seed):
    rng = np.random.default_rng(seed)
    matrix0, matrix1 = np.eye(3) + rng.uniform(-0.2, 0.2, (2, 3, 3)) * [[1, 1, 99], [1, 1, 99], [1e-3, 1e-3, 0]]
    xy = rng.uniform(0, 100, (1, 2))
    transferred = (
        Matches.from_points(xy, xy, [1])
        .transform(matrix0, matrix1)
        .transfer_points(coordinates.transform_points(matrix0, xy + 1), 9)[1]
    )
    np.testing.assert_allclose(transferred.xy1, coordinates.transform_points(matrix1, xy + 1), atol=0.01)
    np.testing.assert_allclose(transferred.swap_images().swap_images().to_table(), transferred.to_table(), atol=1e-4)
