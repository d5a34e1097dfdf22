"""Times singe beside eager torch, Inductor and the floor that memory bandwidth sets.

`python -m benchmarks` runs the named workloads, and `python -m benchmarks.sweep` random cases.
"""
