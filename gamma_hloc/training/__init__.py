"""Training: batches, losses and the loop. Nothing here needs pycolmap, kornia or h5py."""
