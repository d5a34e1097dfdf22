"""Functions that a seed draws, of views, joins, gathers, reductions and updates among tensors.

A step makes its choices from the shapes that it meets, so that most steps are valid.
"""

import random

import torch
import torch.nn.functional as F


def _dim(draw, x):
    return draw.randrange(-x.ndim, x.ndim)


def _dims(draw, x):
    return draw.sample(range(x.ndim), draw.randint(1, x.ndim))


def _index(draw, x):
    choices = [0, -1, slice(None), slice(1, None), slice(None, 2), slice(None, None, 2), None]
    items = [draw.choice(choices) for _ in range(draw.randint(1, x.ndim))]
    return (..., *items) if draw.random() < 0.5 else tuple(items)


def _indices(x, count):
    return (x.detach().sin() * 7.3 + 9.1).long() % count


def _halved(draw, x):
    dim = draw.randrange(x.ndim)
    return x.reshape(*x.shape[:dim], 2, -1, *x.shape[dim + 1 :])


def _merged(draw, x):
    dim = draw.randrange(x.ndim)
    return x.reshape(*x.shape[:dim], -1, *x.shape[dim + 2 :])


def _swapped_halves(draw, x):
    dim = _dim(draw, x)
    first, second = x.chunk(2, dim)
    return torch.cat((-second, first), dim)


def _restacked(draw, x):
    parts = x.unbind(_dim(draw, x))
    return torch.stack([part * (n + 1) for n, part in enumerate(parts)], _dim(draw, x))


VIEWS = [
    lambda draw, x: x[_index(draw, x)],
    lambda draw, x: x.unsqueeze(draw.randint(0, x.ndim)),
    lambda draw, x: x.squeeze(_dim(draw, x)),
    lambda draw, x: x.transpose(_dim(draw, x), _dim(draw, x)),
    lambda draw, x: x.unflatten(_dim(draw, x), (-1, 2)),
    lambda draw, x: x.narrow(_dim(draw, x), 1, 2),
]
UNARY = [
    *VIEWS,
    _halved,
    _merged,
    _swapped_halves,
    _restacked,
    lambda draw, x: x.flatten(draw.randrange(x.ndim)),
    lambda draw, x: x.reshape(4, -1),
    lambda draw, x: x.reshape(1, *x.shape, 1),
    lambda draw, x: x.expand(2, *x.shape),
    lambda draw, x: x.contiguous(),
    lambda draw, x: x.detach() * x,
    lambda draw, x: torch.mul(*x.chunk(2, _dim(draw, x))),
    lambda draw, x: x.sin(),
    lambda draw, x: x.sum(_dims(draw, x), keepdim=draw.random() < 0.5),
    lambda draw, x: x - x.mean(_dims(draw, x), keepdim=True) / 2,
    lambda draw, x: x.logsumexp(_dim(draw, x)),
    lambda draw, x: x.max(_dim(draw, x)).values,
    lambda draw, x: x.var(_dims(draw, x), correction=0),
    lambda draw, x: x.flip(_dim(draw, x)),
    lambda draw, x: x.tril(),
    lambda draw, x: x.repeat_interleave(2, _dim(draw, x)),
    lambda draw, x: x.gather(dim := _dim(draw, x), _indices(x, x.shape[dim])),
    lambda draw, x: x.softmax(_dim(draw, x)),
    lambda draw, x: F.rms_norm(x, x.shape[-1:], eps=0.1),
]
BINARY = [
    lambda draw, x, y: x + y,
    lambda draw, x, y: x.tanh() * y,
    lambda draw, x, y: torch.where(x > 0.1, x.cos(), y),
    lambda draw, x, y: x * y.mean(),
    lambda draw, x, y: x.reshape(y.shape) - y,
    lambda draw, x, y: x[_indices(y, len(x))],
    lambda draw, x, y: x[..., _indices(y, x.shape[-1]) - 1],
    lambda draw, x, y: x[_indices(y, len(x)), ..., _indices(y, x.shape[-1])],
    lambda draw, x, y: torch.cat((x, y), _dim(draw, x)),
    lambda draw, x, y: torch.stack((x, y), _dim(draw, x)),
]
UPDATES = [
    lambda draw, x, y: x.mul_(0.5),
    lambda draw, x, y: x.add_(y.sin()),
    lambda draw, x, y: draw.choice(VIEWS)(draw, x).add_(1),
    lambda draw, x, y: draw.choice(VIEWS)(draw, x).add_(y.sum()),
    lambda draw, x, y: x.__setitem__(_index(draw, x), y.mean()) or x,
]
SHAPES = [(), (4,), (2, 1), (2, 4), (4, 4), (3, 1, 4), (3, 2, 4), (1, 2, 4), (2, 3, 2, 4)]


class _Draws:
    """Repeats a step's choices. `fuse` would refuse the generator itself, which has state."""

    def __init__(self, seed):
        self.state = seed

    def random(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 11) / 2**53

    def randrange(self, *bounds):
        return self.choice(range(*bounds))

    def randint(self, low, high):
        return self.randrange(low, high + 1)

    def choice(self, items):
        return items[int(self.random() * len(items))]

    def sample(self, items, count):
        return sorted(items, key=lambda _: self.random())[:count]


def _function_of(steps, results):
    def function(*tensors):
        values = list(tensors)
        for operation, seed, operands in steps:
            values.append(operation(_Draws(seed), *[values[at] for at in operands]))
        return [values[at] for at in results]

    return function


def random_function(seed, updates):
    """A function, and the shapes of its arguments."""
    draw = random.Random(seed)
    shapes = [draw.choice(SHAPES) for _ in range(3)]
    operations = [(one, 1) for one in UNARY] + [(one, 2) for one in BINARY] * 3
    if updates:  # torch's strides decide whether the other steps copy
        operations = [(one, 1) for one in VIEWS] + [(one, 2) for one in BINARY[:4] + UPDATES * 2]
    steps, length = [], draw.randint(2, 7)
    while len(steps) < length:
        operation, arity = draw.choice(operations)
        operands = [draw.choice([-1, -1, -2, -3]) for _ in range(arity)]
        step = operation, draw.getrandbits(64), operands
        try:
            (last,) = _function_of([*steps, step], [-1])(*map(torch.ones, shapes))
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if 0 < last.numel() <= 1024:
            steps.append(step)
    return _function_of(steps, draw.choice([[-1], [-1, -2], [-3, -1]])), shapes
