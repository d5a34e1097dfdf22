"""Counts the kernels that batches of changing shape compile, and times the steps that wait."""
