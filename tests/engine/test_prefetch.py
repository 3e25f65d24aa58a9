"""The prefetcher, which runs one stage ahead of the next."""

import time

import pytest

from wsi_features.engine.prefetch import Prefetcher


def test_it_keeps_order_and_runs_ahead_only_by_its_budget():
    drawn = []

    def source():
        for number in range(100):
            drawn.append(number)
            yield number

    stream = iter(Prefetcher(source(), budget=50, cost=lambda _: 10))
    time.sleep(0.2)
    assert len(drawn) == 5
    assert list(stream) == list(range(100))


def test_an_error_comes_after_the_items_before_it():
    def source():
        yield 1
        raise KeyError("late")

    stream = iter(Prefetcher(source(), 5))
    assert next(stream) == 1
    with pytest.raises(KeyError):
        next(stream)
