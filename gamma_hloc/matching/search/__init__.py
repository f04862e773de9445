"""The search for the pair of views in which two images match best."""
