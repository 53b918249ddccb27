"""Benchmarks of the whole model, and the timing tools that all benchmarks share."""
