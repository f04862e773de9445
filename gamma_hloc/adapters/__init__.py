"""Adapters from the matcher interfaces of hloc, kornia, vismatch and image-matching-toolbox to `Matcher`."""
