"""Timing and reconstruction benchmarks against other matchers."""
