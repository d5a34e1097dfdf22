"""Times singe beside eager torch, Inductor and the floor that memory bandwidth sets.

`python -m benchmarks` runs the named workloads, from `forward`. All commands share `harness`, and
each other folder is a command by its own name.
"""
