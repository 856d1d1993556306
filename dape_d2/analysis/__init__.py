"""Benchmarks of speed, and diagnostic plots."""
