"""Training images, sources of training pairs, augmentation and synthetic scenes."""
