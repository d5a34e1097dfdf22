"""Ways for a tensor to lie in memory. Each maps a shape to its strides and its storage offset."""


def ordered(*order, step=1, gap=0, offset=0):
    """Dims from slowest to fastest, elements `step` apart, and `gap` more between rows."""

    def layout(shape):
        strides, stride = [0] * len(shape), step
        for nth, dim in enumerate(reversed(order or range(len(shape)))):
            strides[dim] = stride
            stride = stride * max(shape[dim], 1) + (gap if nth == 0 else 0)
        return tuple(strides), offset

    return layout


dense = ordered()
misaligned = ordered(offset=1)
gapped = ordered(gap=3, offset=2)  # cut from longer rows, each of which starts at another alignment
stepped = ordered(step=2, offset=1)


def transposed(shape):
    """The first dim is the fastest."""
    return ordered(*reversed(range(len(shape))))(shape)


def channels_last(shape):
    return ordered(0, *range(2, len(shape)), 1)(shape)


def expanded(shape):
    """The first dim repeats one slice."""
    strides, offset = dense(shape)
    return (0, *strides[1:]), offset


def span(shape, strides, offset):
    """The elements of storage that a view needs."""
    if 0 in shape:
        return offset
    return offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
