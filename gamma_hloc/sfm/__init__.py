"""Reconstruction and localisation: thin stages over pycolmap."""
