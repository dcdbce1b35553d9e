"""Serializes tables as CSV or Parquet downloads."""

import codecs
import io
from typing import Literal

import polars as pl
import polars.selectors as cs
from fastapi import Response

# The characters that start a spreadsheet formula, including their full-width forms. If the list separator is a
# semicolon, quotes are ignored, so a cell also starts after each semicolon and line break.
_FORMULA_PATTERN = r"""(^|[;\r\n])([\s"]*[=+\-@＝＋－＠]|^[\t\r\n])"""


def build_table_response(table: pl.DataFrame, file_stem: str, file_format: Literal["csv", "parquet"]) -> Response:
    buffer = io.BytesIO()
    if file_format == "parquet":
        table.write_parquet(buffer)
    else:
        buffer.write(codecs.BOM_UTF8)  # otherwise Excel decodes the file with a local code page
        table.with_columns(
            cs.string().str.replace_all(_FORMULA_PATTERN, "${1}'${2}"),
            cs.decimal().cast(pl.String).str.strip_chars_end("0").str.strip_chars_end("."),
        ).write_csv(buffer, datetime_format="%Y-%m-%dT%H:%M:%S%:z", line_terminator="\r\n")
    return Response(
        buffer.getvalue(),
        media_type="text/csv" if file_format == "csv" else "application/vnd.apache.parquet",
        headers={"Content-Disposition": f'attachment; filename="{file_stem}.{file_format}"'},
    )
