"""What the tests have in common: inputs, comparisons and ways to choose where they run."""
