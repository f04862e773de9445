"""General utilities: errors, configuration, caching, digests, devices and processes."""
