"""When each row has ended. The host keeps that record, so it costs the GPU no launches."""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from singe_ops._transformers.generation.graph import HostCopy


class StopCheck:
    """`begin` queues the check of a token, and `has_ended` waits for that work alone."""

    def __init__(self, criteria: Any, prompt: Tensor, pad_token: Any, streamer: Any) -> None:
        self._limits = [each for each in criteria if type(each) is MaxLengthCriteria]
        self.max_length: int = min(each.max_length for each in self._limits)
        self._end_tokens: set[int] = set()
        self._criteria = StoppingCriteriaList()
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._end_tokens.update(each.eos_token_id.flatten().tolist())
            elif type(each) is not MaxLengthCriteria:
                self._criteria.append(each)
        self.has_criteria = bool(self._criteria)
        """Whether any runs as itself, and so needs the text."""

        self._pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad_token = pad_token
        self._pad_id = int(pad_token) if self._pads else 0
        self._streamer = streamer
        self._finished_rows: set[int] = set()
        self._is_finished = prompt.new_zeros(len(prompt), dtype=torch.bool)
        self._pending: HostCopy | None = None

    def pad_finished(self, tokens: Tensor) -> Tensor:
        if self._pads and self._finished_rows:
            return torch.where(self._is_finished, self._pad_token, tokens)
        return tokens

    def pads_outside(self, vocabulary: int) -> bool:
        """Whether the next tokens may hold one that no step can take, so that they must be last."""
        return bool(self._finished_rows) and not 0 <= self._pad_id < vocabulary

    def begin(self, tokens: Tensor, text: Any, scores: Any) -> None:
        if self._criteria:
            self._pending = HostCopy(tokens, self._criteria(text, scores).expand_as(tokens))
        elif self._end_tokens or self._streamer is not None:
            self._pending = HostCopy(tokens)

    def has_ended(self) -> bool:
        if self._pending is None:
            return False
        tokens, *stops = self._pending.wait()
        rows = {row for row, token in enumerate(tokens.tolist()) if token in self._end_tokens}
        rows.update(row for each in stops for row, stop in enumerate(each.tolist()) if stop)
        for row in rows - self._finished_rows:
            self._is_finished[row].fill_(True)  # A copy from the host would wait for the GPU.
        self._finished_rows |= rows
        if self._streamer is not None:
            self._streamer.put(tokens)
        return len(self._finished_rows) == len(tokens)

    def finish(self, sequences: Any) -> None:
        for limit in self._limits:  # It warns of a text that outgrew the model's positions.
            limit(sequences[:, :-1], None)
        if self._streamer is not None:
            self._streamer.end()
