"""CUDA kernels for everything between the matmuls: memory speed on any layout."""

import typing as _typing

from singe_ops import _ops
from singe_ops import _stored_names as _stored_names  # lets old pickles load
from singe_ops import _torch as _torch  # registers the ops with torch's subsystems
from singe_ops import nn as nn
from singe_ops._fuse import fuse as fuse
from singe_ops._ops.attention import *  # noqa: F403
from singe_ops._ops.decoding import *  # noqa: F403
from singe_ops._ops.elementwise import *  # noqa: F403
from singe_ops._ops.losses import *  # noqa: F403
from singe_ops._ops.movement import *  # noqa: F403
from singe_ops._ops.reductions import *  # noqa: F403
from singe_ops._ops.rows import *  # noqa: F403
from singe_ops._plan import Launch as Launch
from singe_ops._plan import Plan as Plan
from singe_ops._plan import plan as plan
from singe_ops._transformers import PatchReport as PatchReport
from singe_ops._transformers import patch as patch
from singe_ops._transformers import unpatch as unpatch

# mypy cannot read a computed `__all__`, and would hide every op, so it goes by the imports above.
if not _typing.TYPE_CHECKING:
    __all__ = ["Launch", "PatchReport", "Plan", "fuse", "nn", "patch", "plan", "unpatch"]
    __all__ += _ops.attention.__all__
    __all__ += _ops.decoding.__all__
    __all__ += _ops.elementwise.__all__
    __all__ += _ops.losses.__all__
    __all__ += _ops.movement.__all__
    __all__ += _ops.reductions.__all__
    __all__ += _ops.rows.__all__
