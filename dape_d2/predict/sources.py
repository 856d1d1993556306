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


def map_images[T](
    function: Callable[[np.ndarray], T], source: Any, each: Callable[..., Iterator[T]]
) -> T | list[T] | Iterator[T]:
    """`function` of each image's (H, W, 3) pixels, which are loaded as they are needed.

    Args:
        each: a `map` that may read ahead. A user's iterator, which may be live, does not get it.

    Returns:
        A list for a list, a tuple or a batch with four axes; a lazy iterator for a video's path
        or another iterable; and otherwise the one image's result.
    """

    def load(image: Any) -> np.ndarray:
        if _is_video(image):
            raise DapeError(f"{image} is a video: pass it alone, not among images.")
        return load_image(image)

    if _is_video(source):
        return each(function, (frame.pixels for frame in Video(source)))
    is_array = isinstance(source, np.ndarray | Tensor)
    if isinstance(source, list | tuple) or (is_array and source.ndim == 4):
        return [*each(function, map(load, source))]
    # Open files can be iterated too.
    single = is_array or isinstance(source, str | bytes | Mapping) or hasattr(source, "read")
    if single or not isinstance(source, Iterable):
        return function(load(source))
    return map(function, map(load, source))


def _is_video(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() in VIDEO_SUFFIXES
