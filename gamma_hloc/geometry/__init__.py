"""Pixel coordinates, cameras, epipolar geometry, error metrics and the `Matches` type."""
