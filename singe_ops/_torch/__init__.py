"""Importing this registers the ops with autocast, DTensor, Inductor and vmap."""

from singe_ops._torch import autocast, distributed, inductor, random_ops, vmap  # noqa: F401
