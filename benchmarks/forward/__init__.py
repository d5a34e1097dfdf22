"""The named workloads' forward passes, which `python -m benchmarks` times."""
