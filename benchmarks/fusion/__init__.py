"""Times fused functions as model code writes them: `python -m benchmarks.fusion`."""
