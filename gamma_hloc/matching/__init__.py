"""From two images to their matches: the network passes, and the geometry around them."""
