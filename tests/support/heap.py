"""How much host memory the process holds."""

import ctypes


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def malloc_bytes():
    """From glibc's `mallinfo2`. Unlike resident size, it shows a leak into freed memory."""
    heap = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
    return heap.in_use + heap.mapped
