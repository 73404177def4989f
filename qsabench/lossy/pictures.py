"""A result that is an image or a video, made small enough to keep in a result."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.lossy.distance import value_range
from qsabench.lossy.trajectory import Step
from qsabench.result.quality import Picture

_CHANNELS = (1, 3, 4)
_SMALLEST, _MOST_FRAMES = 8, 4
# The frames of a picture have about this many pixels in all, which keeps a trial under a megabyte.
_MOST_PIXELS, _LONGEST_SIDE = 2**16, 512


def picture_of(control: Step, candidate: Step, seed: int) -> Picture | None:
    """Of the first array that has the shape of images. A larger one shows every nth pixel."""
    for name, array in control.items():
        if (frames := _frames(array)) is None or not np.isfinite(array).all():
            continue
        low, high = value_range(array)
        ours, theirs = (
            (_strip(each).astype(np.float32) - low) / (high - low or 1)
            for each in (frames, _frames(candidate[name]))
        )
        gap = np.abs(ours - theirs).max(axis=-1)
        return Picture(
            name=name,
            seed=seed,
            height=gap.shape[0],
            width=gap.shape[1],
            control=_encoded(ours),
            candidate=_encoded(theirs),
            difference=_encoded(gap / (gap.max() or 1)),
            largest=float(gap.max()),
        )
    return None


def _frames(array: NDArray[Any]) -> NDArray[Any] | None:
    """[frames, height, width, channels], from channels last, before the height, or before the frames."""
    if array.dtype.kind not in "fiu":
        return None
    if array.ndim == 2 and value_range(array) in ((0, 1), (0, 255)):
        array = array[None]
    for axis in (-1, -3, -4):
        if array.ndim >= max(3, -axis) and array.shape[axis] in _CHANNELS:
            moved = np.moveaxis(array, axis, -1)
            if moved.size and min(moved.shape[-3:-1]) >= _SMALLEST:
                return moved.reshape(-1, *moved.shape[-3:])
    return None


def _strip(frames: Any) -> NDArray[Any]:
    """The first and the last frame and some between, side by side, in RGB."""
    shown = frames[np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).round().astype(int)]
    stride = max(np.sqrt(shown[..., 0].size / _MOST_PIXELS), max(shown.shape[1:3]) / _LONGEST_SIDE)
    every = int(np.ceil(stride))
    strip = np.concatenate(list(shown[:, ::every, ::every, :3]), axis=1)
    return np.broadcast_to(strip, (*strip.shape[:2], 3))


def _encoded(shares: NDArray[Any]) -> str:
    return base64.b64encode((255 * shares.clip(0, 1)).round().astype(np.uint8).tobytes()).decode()
