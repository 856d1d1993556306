"""Few-shot detection: benchmarks, shots, methods, the pipeline and its tables."""
