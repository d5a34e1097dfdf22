"""The loop that stands in for transformers' `_sample`.

The graph holds only the model's step, which changes nothing that a caller can see. So the next step
is queued before the host learns whether the text has ended, and the GPU works on it while the host
reads the last token. Nothing is ever picked past the end, so there is nothing to undo.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from singe_ops._transformers.generation.picking import TokenPicker
from singe_ops._transformers.generation.pool import borrow_decoder
from singe_ops._transformers.generation.stopping import StopCheck

# transformers renamed it.
CACHE_NAMES = ("cache", "past_key_values")


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    returns_dict = generation_config.return_dict_in_generate
    scores: Any = () if returns_dict and generation_config.output_scores else None
    raw_logits: Any = () if returns_dict and generation_config.output_logits else None
    cache_name = next(name for name in CACHE_NAMES if name in model_kwargs)
    picker = TokenPicker(logits_processor, generation_config.do_sample, scores is not None)
    stop = StopCheck(stopping_criteria, input_ids, generation_config._pad_token_tensor, streamer)
    are_logits_seen = picker.has_processors or scores is not None or raw_logits is not None
    is_text_seen = picker.has_processors or stop.has_criteria

    prefilled = model._prefill(input_ids, generation_config, model_kwargs, is_first_iteration=True)
    logits = prefilled.logits[:, -1].to(torch.float32, copy=True)
    cache = prefilled[cache_name]  # Phi-3 starts a new one for a long prompt.
    is_cache_returned = returns_dict or getattr(cache, "_is_user_defined", False)
    del prefilled

    mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]
    with borrow_decoder(model, cache, mask) as decoder:
        decoder.load(model, cache, mask, positions, free=not is_cache_returned)
        text = [input_ids]
        for length in range(input_ids.shape[1] + 1, stop.max_length + 1):
            if are_logits_seen:
                logits = logits.clone()  # The next replay overwrites them.
            tokens, processed = picker.pick(logits, text[0], length - 1)
            if scores is not None:
                scores += (processed,)
            if raw_logits is not None:
                raw_logits += (logits,)
            tokens = stop.pad_finished(tokens)
            text.append(tokens[:, None])
            if is_text_seen:
                text = [torch.cat(text, dim=1)]

            stop.begin(tokens, text[0], scores)
            is_last = length == stop.max_length
            may_be_fed = not is_last and not stop.pads_outside(logits.shape[-1])
            runs_ahead = decoder.may_run_ahead and may_be_fed
            if runs_ahead:
                logits = decoder.step(model, tokens)
            if stop.has_ended() or is_last:
                break
            if not runs_ahead:
                logits = decoder.step(model, tokens)

        sequences = torch.cat(text, dim=1)
        if is_cache_returned:  # The last token has not been through the model.
            decoder.hand_back(cache, sequences.shape[1] - input_ids.shape[1] - 1)

    stop.finish(sequences)
    if not returns_dict:
        return sequences
    fields: Any = {"sequences": sequences, "scores": scores, "logits": raw_logits}
    return GenerateDecoderOnlyOutput(**fields, **{cache_name: cache})
