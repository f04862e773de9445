"""Optimized kernels. Each is tested against a reference implementation."""
