"""A whole transformers Llama, timed as it comes, with Liger, and with singe."""
