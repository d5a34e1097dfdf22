"""From logits to the next tokens, as transformers' processors and its pick would go."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from singe_ops._ops.decoding import sample
from singe_ops._ops.elementwise import masked_fill
from singe_ops._ops.reductions import argmax
from singe_ops._transformers.generation.graph import capture_lock

# The options of `sample`, in the order in which it applies them.
_WARPERS = {
    "temperature": stock.TemperatureLogitsWarper,
    "top_k": stock.TopKLogitsWarper,
    "top_p": stock.TopPLogitsWarper,
    "min_p": stock.MinPLogitsWarper,
}


class TokenPicker:
    def __init__(self, processors: Any, do_sample: bool, keeps_scores: bool) -> None:
        processors = list(processors)
        self._do_sample = do_sample
        self._options = _take_warpers(processors) if do_sample and not keeps_scores else {}
        self._processors = [_MinLength.of(each) or each for each in processors]
        self.has_processors = not all(isinstance(each, _MinLength) for each in self._processors)
        """Whether any runs as itself, and so needs the text and logits of its own."""

    def pick(self, logits: Tensor, text: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The tokens, and the scores that the processors gave."""
        scores: Any = logits
        for processor in self._processors:
            if isinstance(processor, _MinLength):
                scores = processor.apply(scores, length)
            else:  # The list checks its signature.
                scores = stock.LogitsProcessorList([processor])(text, scores)  # type: ignore[arg-type]
        if not self._do_sample:
            return argmax(scores, -1), scores
        with capture_lock:
            return sample(scores, **self._options), scores


class _MinLength:
    """One launch while the text is too short. transformers' processors take five at every step."""

    def __init__(self, min_length: int, end_tokens: Tensor) -> None:
        self._min_length = min_length
        self._end_tokens = end_tokens
        self._is_end: Tensor | None = None

    @classmethod
    def of(cls, processor: Any) -> "_MinLength | None":
        if type(processor) is stock.MinLengthLogitsProcessor:
            return cls(processor.min_length, processor.eos_token_id)
        if type(processor) is stock.MinNewTokensLengthLogitsProcessor:
            min_length = processor.prompt_length_to_skip + processor.min_new_tokens
            return cls(min_length, processor.eos_token_id)
        return None

    def apply(self, scores: Tensor, length: int) -> Tensor:
        if length >= self._min_length:
            return scores
        if self._is_end is None:
            vocabulary = torch.arange(scores.shape[-1], device=scores.device)
            self._is_end = torch.isin(vocabulary, self._end_tokens)
        return masked_fill(scores, self._is_end, -torch.inf)


def _take_warpers(processors: list[Any]) -> dict[str, Any]:
    """Removes the last processors for as long as `sample` does their work, and returns how."""
    options = {}
    for name, warper in reversed(_WARPERS.items()):
        last = processors[-1] if processors else None
        if (
            type(last) is warper
            and getattr(last, "filter_value", -torch.inf) == -torch.inf
            and getattr(last, "min_tokens_to_keep", 1) == 1
            and getattr(last, "top_p", 1) > 0
        ):
            options[name] = getattr(processors.pop(), name)
    return options
