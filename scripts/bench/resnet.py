"""The shapes of ResNet-50's 161 gradients."""

from typing import List, Tuple


def gradient_shapes() -> List[Tuple[int, ...]]:
    shapes: List[Tuple[int, ...]] = []

    def convolution(side: int, inputs: int, outputs: int) -> None:
        shapes.extend([(side, side, inputs, outputs), (outputs,), (outputs,)])  # and its batch norm

    convolution(7, 3, 64)
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolution(1, channels, 4 * width)  # the shortcut
        for _ in range(blocks):
            convolution(1, channels, width)
            convolution(3, width, width)
            convolution(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (channels, 1000), (1000,)]
