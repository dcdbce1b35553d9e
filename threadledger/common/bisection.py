"""Isolates the items that make a batch operation fail."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence


def bisect_on_failure[Item](
    items: Sequence[Item], try_process: Callable[[Sequence[Item]], bool], max_failures: float = math.inf
) -> Iterator[tuple[Sequence[Item], bool]]:
    """Call `try_process` on `items`, and recursively on both halves of each slice for which it returns False.

    Yield each slice that is not split further, with whether it succeeded. By default the slices are in order, and a
    failed one has a single item. Splitting stops after `max_failures` failed calls; with that limit the search is
    breadth-first, which keeps the failed slices small.
    """
    pending_slices = deque([items] if items else [])
    failure_count = 0
    while pending_slices:
        batch = pending_slices.popleft()
        has_succeeded = try_process(batch)
        failure_count += not has_succeeded
        if has_succeeded or len(batch) == 1 or failure_count >= max_failures:
            yield batch, has_succeeded
            continue
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        if max_failures == math.inf:
            pending_slices.extendleft(reversed(halves))
        else:
            pending_slices.extend(halves)
