"""Speeds up built transformers models. Nothing here imports transformers until `patch` needs it."""

from singe_ops._transformers.patching import patch, unpatch
from singe_ops._transformers.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
