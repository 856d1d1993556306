import threading

import pytest
import torch

from dape_d2.utils.threads import side_by_side


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_items_overlap_and_results_keep_their_order():
    second_is_done = threading.Event()

    def work(item):
        assert second_is_done.wait(30) if item == 0 else not second_is_done.set()
        return item, torch.get_num_threads()

    found = side_by_side(work, range(6), alone=lambda item: item == 3)
    assert [*found] == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 1), (5, 1)]


def test_only_a_few_items_are_read_ahead():
    items = iter(range(100))
    assert next(side_by_side(abs, items)) == 0
    assert next(items) == 3


@pytest.mark.parametrize("items", [(1 // x for x in (1, 1, 0)), [1, 1, 0, 1]])
def test_an_error_comes_after_the_results_before_it(items):
    found = side_by_side(lambda x: 2 // x, items)
    assert [next(found), next(found)] == [2, 2]
    with pytest.raises(ZeroDivisionError):
        next(found)
