"""Tests that run in two processes, which gloo connects over loopback."""
