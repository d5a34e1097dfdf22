"""The modules that pickles of earlier releases name, and where their contents are now."""

import sys

from singe_ops._ops import attention, elementwise, movement, reductions
from singe_ops.nn import _appender

sys.modules.update(
    {
        "singe_ops._appender": _appender,
        "singe_ops._attention": attention,
        "singe_ops._elementwise": elementwise,
        "singe_ops._movement": movement,
        "singe_ops._reductions": reductions,
    }
)
