"""Rendered scenes with exact cameras and depth, for the demo, the tests and training."""
