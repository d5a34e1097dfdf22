"""Programs as `fuse`, vmap, DTensor and Inductor see them.

`graph` is a program's structure, and `text` converts it at the boundary of `singe::fused`.
`operations` is the native table of operations, and `lowering` gives the program of an op's call.
"""
