"""Places for labels in a picture, clear of the objects and of each other."""

from collections.abc import Sequence

import cv2
import numpy as np

# A box with this share of the picture loses little under a label, and may leave no other place.
BACKDROP_SHARE = 1 / 4
# What it costs to cover a cell.
LABEL, OBJECT = 1, 8

# (x0, y0, x1, y1) in pixels, with the last row and column, as Pillow draws rectangles.
Box = Sequence[int]
Pair = tuple[int, int]


class Layout:
    """Which square cells of a picture are taken. Sizes are (width, height), and places (x, y)."""

    def __init__(self, size: Pair, boxes: Sequence[Box], cell: int) -> None:
        self.cell = cell
        self.taken = np.zeros((size[1] // cell, size[0] // cell), np.uint8)
        for x0, y0, x1, y1 in map(self._cells, boxes):
            if (area := self.taken[y0:y1, x0:x1]).size < BACKDROP_SHARE * self.taken.size:
                area[:] = OBJECT

    def beside(self, box: Box, size: Pair) -> Pair | None:
        """Take a free place that touches the box, if there is one."""
        (x0, y0, x1, y1), (w, h) = self._cells(box), self._span(size)
        last_x, last_y = self.taken.shape[1] - w, self.taken.shape[0] - h
        if min(last_x, last_y) < 0:
            return None
        places = [(x, y) for y in (y0 - h, y1) for x in (x0, x1 - w, (x0 + x1 - w) // 2)]
        places += [(x, y) for x in (x1, x0 - w) for y in (y0, y1 - h)]
        for x, y in places:
            x, y = max(0, min(x, last_x)), max(0, min(y, last_y))
            if not np.count_nonzero(area := self.taken[y : y + h, x : x + w]):
                area[:] = LABEL
                return x * self.cell, y * self.cell
        return None

    def at_edge(self, size: Pair) -> Pair:
        """The place along the picture's edges that hides least, and is near a corner."""
        (w, h), sums = self._span(size), cv2.integral(self.taken)
        costs = sums[h:, w:] - sums[:-h, w:] - sums[h:, :-w] + sums[:-h, :-w]
        dy, dx = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in costs.shape)
        costs = np.where(np.outer(dy, dx) == 0, costs + np.add.outer(dy, dx), np.inf)
        y, x = divmod(int(costs.argmin()), costs.shape[1])
        return x * self.cell, y * self.cell

    def _cells(self, box: Box) -> list[int]:
        x0, y0, x1, y1 = (max(0, value) // self.cell for value in box)
        return [x0, y0, x1 + 1, y1 + 1]

    def _span(self, size: Pair) -> Pair:
        return -(-size[0] // self.cell), -(-size[1] // self.cell)
