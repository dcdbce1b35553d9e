"""Column and table declarations for the derived tables. No column is nullable."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

import polars as pl


@dataclass(frozen=True, eq=False)
class Column:
    dtype: pl.DataType
    sql: str
    default: Any

    @cached_property
    def default_literal(self) -> pl.Expr:
        return pl.lit(self.default, self.dtype)


MONEY_SCALE = 24

TEXT = Column(pl.String(), "String", "")
LABEL = Column(pl.String(), "LowCardinality(String)", "")  # text with few distinct values
LABELS = Column(pl.List(pl.String()), "Array(LowCardinality(String))", [])
TEXTS = Column(pl.List(pl.String()), "Array(String)", [])
FLAG = Column(pl.Boolean(), "Bool", False)
UINT8 = Column(pl.UInt8(), "UInt8", 0)
COUNT = Column(pl.Int64(), "Int64", 0)
COUNTS = Column(pl.List(pl.Int64()), "Array(Int64)", [])
NUMBER = Column(pl.Float64(), "Float64", 0.0)
ID = Column(pl.UInt64(), "UInt64", 0)  # a span id, a sequence number or a 64-bit digest
IDS = Column(pl.List(pl.UInt64()), "Array(UInt64)", [])
TRACE_ID = Column(pl.Binary(), "FixedString(16)", bytes(16))
TIME = Column(pl.Int64(), "DateTime64(9, 'UTC')", 0)  # nanoseconds in frames
MONEY = Column(pl.Decimal(38, MONEY_SCALE), f"Decimal(38, {MONEY_SCALE})", Decimal(0))

Columns = Mapping[str, Column]
THREAD: Columns = {"tenant": LABEL, "thread_id": TEXT}


@dataclass(frozen=True, eq=False)
class Table:
    """A derived table whose rows belong to threads. `key` is unique within a thread."""

    name: str
    columns: Columns
    key: tuple[str, ...]

    def build_empty_frame(self) -> pl.DataFrame:
        return build_empty_frame({**THREAD, **self.columns})


def build_empty_frame(columns: Columns) -> pl.DataFrame:
    return _build_cached_empty_frame(tuple(columns.items())).clone()


@cache
def _build_cached_empty_frame(columns: tuple[tuple[str, Column], ...]) -> pl.DataFrame:
    return pl.DataFrame(schema={name: column.dtype for name, column in columns})


def is_all_default(series: pl.Series) -> bool:
    """Return whether every value is empty, zero or false. This is true of most columns in any one workload."""
    if series.dtype.is_nested():
        return not series.list.len().max()
    if series.dtype == pl.Binary or (len(series) and series[0]):
        return False
    return not (series != "").any() if series.dtype == pl.String else not series.max() and not series.min()


def is_uniform(series: pl.Series) -> bool:
    return series.is_empty() or (series[0] == series[-1] and bool((series == series[0]).all()))


def concat_compact(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    if len(frames) == 1 and frames[0].n_chunks() == 1:
        return frames[0]
    return build_compact_frame(pl.concat(frames, rechunk=False).iter_columns())


def build_compact_frame(input_columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Return a single-chunk frame in which the all-default columns of each type share one buffer."""
    defaults_by_type: dict[pl.DataType, pl.Series] = {}
    columns = []
    for series in input_columns:
        if not is_all_default(series):
            columns.append(series.rechunk())
        else:
            if series.dtype not in defaults_by_type:
                defaults_by_type[series.dtype] = series.rechunk()
            columns.append(defaults_by_type[series.dtype].alias(series.name))
    return pl.DataFrame(columns)


def conform_frame(frame: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """Select `columns`, cast them to their types, and fill missing values and columns with the defaults."""
    if not frame.width:
        return build_empty_frame(columns)
    # polars keeps a constant column as one value until a Series is taken from it, so none is taken here.
    types, null_counts = frame.schema, frame.null_count().row(0, named=True)
    conversions = [
        (
            pl.col(name).cast(column.dtype).fill_null(column.default_literal)
            if name in types
            else column.default_literal
        ).alias(name)
        for name, column in columns.items()
        if types.get(name) != column.dtype or null_counts[name]
    ]
    return (frame.with_columns(conversions) if conversions else frame)[list(columns)]
