"""Fine-tunes a small model with LoRA, stock and then patched, and compares loss, speed and memory.

The text is Python's own reference documentation, which every installation has.
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import singe_ops


def with_adapters(name: str, device: str) -> Any:
    torch.manual_seed(0)  # Both runs start from the same adapters.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    return peft.get_peft_model(model, config).to(device).train()


def train(model: Any, batches: Tensor) -> tuple[list[float], str]:
    """The loss at each step, and a line about speed and memory."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    losses, times = [], []
    for tokens in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=batches.is_cuda):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the GPU.
        times.append(time.perf_counter())
    rate = batches[1:].numel() / (times[-1] - times[0])  # The first step compiles kernels.
    if not batches.is_cuda:
        return losses, f"{rate:,.0f} tokens/s on the CPU"
    return losses, f"{rate:,.0f} tokens/s, peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20 if device == "cuda" else 5)
    parser.add_argument("--batch", type=int, default=8 if device == "cuda" else 1)
    parser.add_argument("--length", type=int, default=2048 if device == "cuda" else 64)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    windows = text.unfold(0, options.length, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].to(device)

    stock_losses, stock_summary = train(with_adapters(options.model, device), batches)
    model = with_adapters(options.model, device)
    print(singe_ops.patch(model, keep_logits=False), end="\n\n")
    losses, summary = train(model, batches)

    print("step   stock  patched")
    for step, (stock_loss, loss) in enumerate(zip(stock_losses, losses, strict=True), 1):
        print(f"{step:4}  {stock_loss:6.4f}   {loss:6.4f}")
    print(f"\nstock:   {stock_summary}\npatched: {summary}")


if __name__ == "__main__":
    main()
