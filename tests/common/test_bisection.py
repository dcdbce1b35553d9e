import random

import pytest

from threadledger.common.bisection import bisect_on_failure


@pytest.mark.parametrize("seed", range(5))
def test_isolates_failing_items_in_order(seed):
    items = range(100)
    failing_items = set(random.Random(seed).sample(items, seed * 3))
    results = list(bisect_on_failure(items, failing_items.isdisjoint))
    assert [item for batch, _ in results for item in batch] == list(items)
    assert {item for batch, has_succeeded in results if not has_succeeded for item in batch} == failing_items


def test_failure_limit_leaves_balanced_slices():
    results = list(bisect_on_failure(range(64), lambda _: False, max_failures=4))
    assert [(len(batch), has_succeeded) for batch, has_succeeded in results] == [(16, False)] * 4
