"""Readers and writers for images, text inputs, hloc's h5 files and COLMAP models."""
