"""Image pairs: generation, pairs files and processing order."""
