"""SQL expressions that tamper with stored values."""

import re


def build_changed_value(name, column_type):
    """Return an SQL expression for the smallest change to column `name` that its type allows."""
    column, column_type = f"`{name}`", re.sub(r"LowCardinality\((\w+)\)", r"\1", column_type)
    if size := re.match(r"FixedString\((\d+)\)", column_type):
        return f"toFixedString(substring(SHA256({column}), 1, {size[1]}), {size[1]})"
    changes = {
        "String": f"concat({column}, 'x')",
        "Array": f"arrayResize({column}, length({column}) + 1)",
        "Bool": f"NOT {column}",
        "DateTime64": f"addNanoseconds({column}, 1)",
        "Decimal": f"{column} + CAST('0.000000000000000000000001', '{column_type}')",
    }
    return changes.get(column_type.partition("(")[0], f"CAST({column} + 1, '{column_type}')")
