"""The COLMAP comparison: the same images, pairs and mapper for several matchers."""
