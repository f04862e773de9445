"""Matching a list of pairs into hloc's two h5 files, resumably. `driver.py` is the entry point."""
