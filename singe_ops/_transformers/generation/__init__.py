"""Greedy search and sampling, with one CUDA graph for each token.

Start at `loop`. It takes logits from a `decoder`, which replays a `graph` of the model's step over
a `cache` of its own, and hands them to `picking` and `stopping`. The `pool` keeps idle decoders
while a `snapshot` says that they still fit the model. `obstacles` says what is left to
transformers' own loop.
"""
