"""The mixins for the parts of a model that need transformers."""

from singe_ops._transformers.attention import Attention
from singe_ops._transformers.decoder_layer import DecoderLayer
from singe_ops._transformers.experts import Experts
from singe_ops._transformers.mlp import GatedMLP
from singe_ops._transformers.replacement import Patched
from singe_ops._transformers.rotary import RotaryEmbedding, RotaryEmbeddingByLayerType
from singe_ops._transformers.sparse_block import SparseBlock

PARTS: tuple[type[Patched], ...] = (
    Attention,
    DecoderLayer,
    Experts,
    GatedMLP,
    RotaryEmbedding,
    RotaryEmbeddingByLayerType,
    SparseBlock,
)
