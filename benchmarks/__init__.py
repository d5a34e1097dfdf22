"""Times singe beside eager torch, Inductor and the floor that memory bandwidth sets.

`python -m benchmarks` runs the named workloads, from `forward`. The folders `backward`, `sweep`,
`layer`, `model`, `stalls`, `ulps` and `chart` are commands by their own names, and all share
`harness`.
"""
