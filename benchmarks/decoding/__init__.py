"""The ops of a decoding step, by themselves."""
