"""Streams a small chat model's text, and prints tokens a second before and after the patch."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import singe_ops


def timed_generate(
    model: Any, inputs: Any, max_tokens: int, streamer: Any
) -> tuple[list[int], float]:
    """The new tokens, and how many came each second."""
    model.generate(**inputs, max_new_tokens=4, do_sample=False)  # The first call is slower.
    start = time.perf_counter()
    sequences = model.generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, streamer=streamer
    )
    tokens = sequences[0, inputs["input_ids"].shape[1] :].tolist()  # This waits for the GPU.
    return tokens, len(tokens) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=100)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(device)
    chat = [{"role": "user", "content": options.prompt}]
    inputs: Any = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    inputs = inputs.to(device)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    stock_tokens, stock_rate = timed_generate(model, inputs, options.max_tokens, streamer)
    print(f"\n{singe_ops.patch(model)}\n")
    tokens, rate = timed_generate(model, inputs, options.max_tokens, streamer)

    print(f"\nbefore: {stock_rate:.1f} tokens/s on {device}")
    print(
        f"after:  {rate:.1f} tokens/s, {'the same' if tokens == stock_tokens else 'other'} tokens"
    )


if __name__ == "__main__":
    main()
