"""Image retrieval with the matcher's own coarse descriptors, and the pair graphs that it proposes."""
