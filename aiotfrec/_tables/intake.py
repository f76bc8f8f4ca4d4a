"""Opening a caller's table as record batches, with all of its columns under their whole names."""

import json
import re
import sys
from collections import Counter
from typing import Any

import pyarrow as pa


def open_batches(table: Any) -> Any:
    """Return a `RecordBatchReader`."""
    reader = _reader(table)
    for name, count in Counter(reader.schema.names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; a feature needs a name of its own")
    # The metadata outlives sorting and shuffling, which would pair the labels with the wrong rows.
    if index := named_range(reader.schema, table.num_rows if isinstance(table, pa.Table) else None):
        raise ValueError(
            f"the pandas index {index[0]!r} is only in this table's metadata, which does not follow its "
            "rows; pass the DataFrame, or call reset_index() on that first. To do without the index, pass "
            "table.replace_schema_metadata()"
        )
    return reader


def is_row_label(field: Any) -> bool:
    """Recognize the row numbers that pandas adds as a column once a frame was filtered or sorted."""
    return bool(re.fullmatch(r"__index_level_\d+__", field.name)) and pa.types.is_integer(field.type)


def named_range(schema: Any, rows: int | None) -> tuple[str, range] | None:
    """Return a named `RangeIndex`, which pandas stores as metadata. As there, it must fit the `rows`."""
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name, labels = index["name"], range(index["start"], index["stop"], index["step"])
        fits = rows in (None, len(labels))
    except (TypeError, ValueError, LookupError, OverflowError, RecursionError):
        return None
    return (str(name), labels) if fits and name is not None and str(name) not in schema.names else None


def with_index_column(schema: Any, name: str) -> Any:
    """Add the column for a `named_range`, which pandas will take as the index again."""
    column = {
        "name": name,
        "field_name": name,
        "pandas_type": "int64",
        "numpy_type": "int64",
        "metadata": None,
    }
    about = schema.pandas_metadata
    about |= {"index_columns": [name], "columns": [*about.get("columns", []), column]}
    return schema.append(pa.field(name, pa.int64())).with_metadata(
        schema.metadata | {b"pandas": json.dumps(about)}
    )


def _reader(table: Any) -> Any:
    # Arrow's C interface would cut a name at a NUL, and lose the types of a reader's errors.
    if isinstance(table, pa.RecordBatchReader):
        return table
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if isinstance(table, pa.Table):
        return table.to_reader()
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"expected a table with __arrow_c_stream__, as of pyarrow, pandas, Polars or DuckDB, not "
            f"{type(table).__name__}; pyarrow.table() takes a dict of columns, and write_shards takes rows"
        )
    try:
        if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
            return pa.Table.from_pandas(_without_named_index(table)).to_reader()
        names = getattr(table, "column_names", None) or getattr(table, "columns", None)
        for name in names if isinstance(names, list | tuple) else ():
            if isinstance(name, str) and "\0" in name:
                raise ValueError(f"column {name!r}: a {type(table).__name__} cannot export a NUL; rename it")
        return pa.RecordBatchReader.from_stream(table)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
        raise ValueError(f"this {type(table).__name__} is no table of Arrow columns: {error}") from None


def _without_named_index(frame: Any) -> Any:
    """Make columns of the named levels. pandas exports no values for a range, even one that was a column."""
    names = frame.index.names
    for level in reversed(range(len(names))):
        if (name := names[level]) is None:
            continue
        is_copy = name in frame.columns
        if is_copy and not frame.index.get_level_values(level).equals(frame.set_index(name).index):
            raise ValueError(f"the index and a column are both named {name!r}, but differ; rename one")
        # By name, since a level's number would be taken for a name that is that number.
        frame = frame.reset_index(name, drop=is_copy)
    return frame
