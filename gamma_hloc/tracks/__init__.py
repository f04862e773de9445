"""From matches between pairs to keypoints that all of an image's pairs share."""
