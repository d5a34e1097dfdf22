"""The README's chart."""
