"""Progress lines with the time left, fit for a terminal and a log file alike."""

import datetime
import logging
import time
from collections.abc import Collection, Iterator

SECONDS_BETWEEN_LINES = 30

logger = logging.getLogger(__name__)


def track[T](items: Collection[T], description: str) -> Iterator[T]:
    start = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - last_line > SECONDS_BETWEEN_LINES:
            last_line = now
            left = datetime.timedelta(seconds=int((now - start) / done * (len(items) - done)))
            logger.info("%s: %d/%d  eta: %s", description, done, len(items), left)
