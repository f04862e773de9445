"""Two-view benchmarks: dataset loaders, protocols and baseline matchers."""
