"""Several images at once: a small model's operations are too short to share among cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

# More would only wait for the interpreter's lock.
MAX_WORKERS = 4


def side_by_side[T, R](
    function: Callable[[T], R], items: Iterable[T], alone: Callable[[T], bool] = lambda _: False
) -> Iterator[R]:
    """`map`, on threads that share this one's cores. A few items are read ahead, on this thread.

    Results and errors come in order, also when `items` raises one.

    Args:
        alone: whether an item is to run on this thread, with all cores.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        yield from map(function, items)
        return
    # As many as leave the fewest cores idle.
    workers = min(range(MAX_WORKERS, 1, -1), key=lambda count: threads % count)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(
        workers, initializer=torch.set_num_threads, initargs=(threads // workers,)
    )
    try:
        for item in _until_error(items):
            if isinstance(item, tuple) and not alone(*item):
                pending.append(pool.submit(function, *item))
                if len(pending) > workers:
                    yield pending.popleft().result()
                continue
            while pending:
                yield pending.popleft().result()
            if isinstance(item, Exception):
                raise item
            yield function(*item)
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers also changed the default for new threads


def _until_error[T](items: Iterable[T]) -> Iterator[tuple[T] | Exception]:
    try:
        yield from zip(items)
    except Exception as error:
        yield error
