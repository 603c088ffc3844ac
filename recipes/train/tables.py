"""CSV text in which a name never becomes a spreadsheet's formula."""

import csv
import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r\n])")


def as_csv(table: pd.DataFrame) -> str:
    """A `file` that looks like a formula gains "./", and so still opens. Other text gains "'"."""
    safe = table.map(partial(_guard, "'")).assign(file=table["file"].map(partial(_guard, "./")))

    def text(quoting: Any) -> str:
        return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n", quoting=quoting)

    plain = text(csv.QUOTE_MINIMAL)
    # Some spreadsheets start a new cell at these characters too, unless they stand in quotes.
    return text(csv.QUOTE_ALL) if re.search(r"[;\t\r]", plain) else plain


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `as_csv` in UTF-8."""
    path.write_bytes(as_csv(table).encode())


def _guard(prefix: str, value: object) -> object:
    return prefix + value if isinstance(value, str) and _FORMULA.match(value) else value
