"""Sources of training pairs. Each generates its pairs on the training device."""
