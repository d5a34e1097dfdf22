"""The typed wrappers of the ops, and what the rest of the package knows about each op."""
