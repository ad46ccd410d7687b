"""Reads the rows of a Hugging Face dataset from its Arrow table, without running its transforms."""

from __future__ import annotations

from typing import Any

from stepwatch.probe.runtime.instances import instances

_ROWS_COMPARED = 8


def is_table(dataset: object) -> bool:
    return hasattr(type(dataset), "column_names") and {"_data", "_indices"} <= getattr(dataset, "__dict__", {}).keys()


def all_tables() -> list[Any]:
    return [*filter(is_table, instances(lambda names: {"column_names", "train_test_split"} <= names))]


def source_row(table: Any, index: int) -> int:
    """The row's number before the dataset was shuffled, filtered or split."""
    return index if table._indices is None else int(table._indices.column(0)[index].as_py())


def row_of(table: Any, index: int) -> dict[str, Any]:
    row: dict[str, Any] = table.data.table.slice(source_row(table, index), 1).to_pylist()[0]
    return row


def widest(table: Any) -> Any:
    """The dataset that this one was cut from. A trainer drops the columns that the model does not take."""
    own, count = {*table.column_names}, len(table)
    indices = range(0, count, max(1, count // _ROWS_COMPARED))

    def has_the_same_rows(other: Any) -> bool:
        shared = own.intersection(other.column_names)
        ours, theirs = ([[row_of(each, at)[name] for name in shared] for at in indices] for each in (table, other))
        # As text, since NaN equals nothing. A column of two classes could agree by chance.
        return repr(ours) == repr(theirs) and len({*map(repr, ours)}) > len(ours) / 2

    wider = [other for other in all_tables() if len(other) == count and {*other.column_names} - own]
    wider.sort(key=lambda other: -len(other.column_names))
    return next(filter(has_the_same_rows, wider), table)
