"""Whole models, and a head with its loss: stock, compiled, with Liger and with singe."""
