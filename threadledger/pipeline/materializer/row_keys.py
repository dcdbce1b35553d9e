"""Key columns, and set operations on 64-bit hashes of rows."""

from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.processors.derivation.derive import Frames, concat_frames
from threadledger.processors.derivation.schema import build_compact_frame
from threadledger.records.arrays import Array
from threadledger.storage.queries.records import POINTER

type ThreadKeys = Iterable[tuple[str, str]] | pl.DataFrame
"""Pairs of tenant and thread id."""

THREAD_KEY, TRACE_KEY = ["tenant", "thread_id"], ["tenant", "trace_id"]
_MIN_COMPACTED_ROWS = 50_000


def hash_rows(frame: pl.DataFrame, columns: list[str]) -> Array:
    """Return one hash for each row. The hashes are stable only within one process."""
    return frame[columns].hash_rows().to_numpy()


def is_in(values: Array, value_set: Array) -> Array:
    return np.asarray(pc.is_in(pa.array(values), pa.array(value_set)))


def take_rows(frame: pl.DataFrame, indexes: Array) -> pl.DataFrame:
    """Return the rows at the sorted `indexes`. In a large result, all-default columns keep sharing their memory."""
    if len(indexes) == frame.height:
        return frame
    if len(indexes) < _MIN_COMPACTED_ROWS:
        return frame[indexes]
    return build_compact_frame(series.gather(indexes) for series in frame)


def get_record_pointers(frames: Frames) -> pl.DataFrame:
    return concat_frames([frames[table][POINTER] for table in ("spans", "events")])


def to_thread_key_frame(threads: ThreadKeys) -> pl.DataFrame:
    if isinstance(threads, pl.DataFrame):
        return threads[THREAD_KEY]
    return pl.DataFrame(list(threads), dict.fromkeys(THREAD_KEY, pl.String), orient="row")
