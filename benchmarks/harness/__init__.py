"""What the commands share: the workloads, and how a case is checked, timed and judged."""
