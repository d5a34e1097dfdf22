import pytest


@pytest.fixture
def steps(monkeypatch):
    """Lets the patch's loop run on the CPU too, and lists the batch size of each of its steps."""
    from singe_ops._transformers.generation import decoder, obstacles

    def step(self, model, tokens):
        sizes.append(len(tokens))
        return original(self, model, tokens)

    sizes, original = [], decoder.Decoder.step
    monkeypatch.setattr(obstacles, "DEVICE_TYPES", ("cuda", "cpu"))
    monkeypatch.setattr(decoder.Decoder, "step", step)
    return sizes


@pytest.fixture
def check(steps):
    """Compares a request with stock's, and asserts which loop served it."""
    from tests.transformers_integration.generation.support import assert_same_outcome

    def check(patched, stock, inputs, takes_own_loop=True, **options):
        steps.clear()
        result = assert_same_outcome(patched, stock, inputs, **options)
        assert bool(steps) == takes_own_loop
        return result

    return check
