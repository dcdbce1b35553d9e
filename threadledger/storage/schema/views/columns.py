"""SQL fragments that the views share. Each view's table has the alias `t`."""

THREAD_COLUMNS = "tenant thread_id opened"
MAP_TYPE = "Map(String, String)"


def build_span_id_sql(column: str) -> str:
    return f"if(t.{column} = 0, '', leftPad(lower(hex(t.{column})), 16, '0'))"


TRACE_ID_SQL = "lower(hex(t.trace_id))"
ID_COLUMNS = {"trace_id": f"if(empty(t.trace_id), '', {TRACE_ID_SQL})", "span_id": build_span_id_sql("span_id")}


def build_select(
    table: str, copied_columns: str, computed_columns: dict[str, str] | None = None, predicate: str = "1"
) -> str:
    """Return a view's query. `copied_columns` is a space-separated list of the columns that are selected unchanged."""
    columns = {name: f"t.`{name}`" for name in copied_columns.split()} | (computed_columns or {})
    column_list = ", ".join(f"{sql} AS `{name}`" for name, sql in columns.items())
    return (
        f"SELECT {column_list} FROM {{database}}.{table} AS t{'' if table == 'records' else ' FINAL'} WHERE {predicate}"
    )


# The columns of the Collector's ClickHouse exporter that have the same expression over `spans` and `records`.
OTEL_COLUMNS = {
    "TraceId": TRACE_ID_SQL,
    "SpanId": build_span_id_sql("span_id"),
    "ParentSpanId": build_span_id_sql("parent_span_id"),
    "SpanName": "t.name",
    "SpanKind": (
        "transform(t.span_kind, [1, 2, 3, 4, 5], ['Internal', 'Server', 'Client', 'Producer', 'Consumer'],"
        " 'Unspecified')"
    ),
}
