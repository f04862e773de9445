"""The neural network. `gamma.py` assembles it from the stages in the other modules.

B is the batch size, C the channels, N the coarse cells of an image, K the kept cells and M the matches.
Coarse cell i is centered on pixel 8i, and fine cell j on pixel 2j.
"""
