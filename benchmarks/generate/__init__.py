"""Decoding through `model.generate`, against the time that reading its bytes takes."""
