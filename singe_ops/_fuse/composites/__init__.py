"""The functions of torch that are traced as a few lines of other ones, by their names.

Each has the parameters of torch's own, and gets its halves in float32. At a kink it takes the
branch whose gradient torch gives. A branch that is not taken must stay finite, since its gradient
is multiplied by zero.
"""

from singe_ops._fuse.composites import (  # noqa: F401 (each adds to the table)
    activations,
    classification,
    dropout,
    losses,
    maths,
    movement,
    norms,
    singe,
    statistics,
)
from singe_ops._fuse.composites.table import COMPOSITES, Composite

# Other spellings of their parameters.
COMPOSITE_KEYWORDS = {"self": "input", "x": "input", "axis": "dim", "keepdims": "keepdim"}

__all__ = ["COMPOSITES", "COMPOSITE_KEYWORDS", "Composite"]
