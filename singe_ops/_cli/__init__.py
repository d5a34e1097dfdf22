"""The commands of `python -m singe_ops`."""
