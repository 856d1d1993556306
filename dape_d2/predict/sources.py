"""What `Predictor.predict` is given: one image, or several."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..data.images import load_image
from ..data.video import VIDEO_SUFFIXES, Video
from ..utils.errors import DapeError


def map_images[T](function: Callable[[np.ndarray], T], source: Any) -> T | list[T] | Iterator[T]:
    """`function` of each image's (H, W, 3) pixels, which are loaded one at a time.

    Returns:
        A list for a list, a tuple or a batch with four axes; a lazy iterator for a video's path
        or another iterable; and otherwise the one image's result.
    """

    def apply(image: Any) -> T:
        if _is_video(image):
            raise DapeError(f"{image} is a video: pass it alone, not among images.")
        return function(load_image(image))

    if _is_video(source):
        return (function(frame.pixels) for frame in Video(source))
    if isinstance(source, np.ndarray | Tensor):
        return [*map(apply, source)] if source.ndim == 4 else apply(source)
    if isinstance(source, list | tuple):
        return [*map(apply, source)]
    # Open files can be iterated too.
    single = isinstance(source, str | bytes | Mapping) or hasattr(source, "read")
    return map(apply, source) if isinstance(source, Iterable) and not single else apply(source)


def _is_video(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() in VIDEO_SUFFIXES
