"""torch's own table of ops, imported without its effects on the rest of the process."""

import functools

import torch


@functools.cache
def opinfos():
    """By full name. The import takes seconds, so collection does not do it."""
    flags = vars(torch.backends.m)
    allowed = flags["__allow_nonbracketed_mutation_flag"]
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    finally:
        flags["__allow_nonbracketed_mutation_flag"] = allowed
    return {info.full_name: info for info in op_db}
