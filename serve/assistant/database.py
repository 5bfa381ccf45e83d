"""Queries that can only read one SQLite file, within limits of time and size."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from llm.errors import UserError

SECONDS, MOST_ROWS, MOST_VALUE_BYTES, MOST_COLUMNS = 5, 50, 1 << 20, 500
SHOWN_CHARACTERS = 1000
READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


def schema_of(file: Path) -> str:
    with closing(_connect(file)) as database:
        try:
            rows = database.execute("SELECT sql FROM sqlite_master WHERE type IN ('table', 'view')")
            return " ".join(" ".join(f"{sql};".split()) for (sql,) in rows)
        except sqlite3.Error as error:
            raise UserError(f"--database {file}: {error}") from None


def select(file: Path, query: str) -> dict[str, Any]:
    deadline = time.monotonic() + SECONDS
    with closing(_connect(file)) as database:
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action not in READING))
        database.set_progress_handler(lambda: time.monotonic() > deadline, 100)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_VALUE_BYTES)
        database.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, MOST_COLUMNS)
        database.row_factory = lambda _, row: [_shown(value) for value in row]
        try:
            cursor = database.execute(query)
            rows = cursor.fetchmany(MOST_ROWS + 1)
        except (sqlite3.Error, ValueError) as error:
            late = time.monotonic() > deadline
            raise UserError(f"it took over {SECONDS} seconds" if late else str(error)) from None
        columns = [column[0] for column in cursor.description or []]
    note = {"note": f"only the first {MOST_ROWS} rows"} if rows[MOST_ROWS:] else {}
    return note | {"columns": columns, "rows": rows[:MOST_ROWS]}


def _connect(file: Path) -> sqlite3.Connection:
    try:
        return sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)
    except sqlite3.Error as error:
        raise UserError(f"--database {file.name}: {error}") from None


def _shown(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    is_long = isinstance(value, str) and len(value) > SHOWN_CHARACTERS
    return f"{value[:SHOWN_CHARACTERS]}…" if is_long else value
