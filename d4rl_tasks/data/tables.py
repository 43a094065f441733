"""Reading chosen columns of a CSV, Parquet or xlsx file with pandas, wherever in the file the table starts."""

import csv
import gzip
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet
import python_calamine

from d4rl_tasks import machine
from d4rl_tasks.data.cells import EMPTY, decimal_mark
from d4rl_tasks.errors import UserError

SEPARATORS = (";", "\t", "|", ",", " ")
HEAD_ROWS = 200  # searched for the header, and for signs of the decimal mark
CHUNK_ROWS = 100_000


class Chunk(NamedTuple):
    cells: pd.DataFrame  # under the names that were asked for; the index is the row's number in the file
    decimal: str


class Header(NamedTuple):
    """One way to read the top of a table."""

    found: int  # how many of the wanted columns it has
    skip: int  # the rows above the data
    names: list[str]


def _plain(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def _positions(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    positions = []
    for name in wanted:
        exact = [i for i, other in enumerate(names) if other.strip() == name]
        matches = exact or [i for i, other in enumerate(names) if _plain(other) == _plain(name)]
        if len(matches) != 1:
            problem = f"{len(matches)} columns are named" if matches else "no column is named"
            raise UserError(f"{problem} {name!r}. The columns: {', '.join(map(repr, names[:100]))}")
        positions.append(matches[0])
    return positions


def _header(rows: list[list[str]], wanted: Sequence[str]) -> Header:
    """The first row with the most wanted names. For columns given by number, the table starts at its first numbers."""
    names = set(map(_plain, wanted))
    if all(name.isdecimal() for name in names):
        for skip, row in enumerate(rows):
            numbers = [str(i) for i in range(len(row))]
            if names <= set(row) and row in (numbers, ["", *numbers[:-1]]):  # pandas's header for unnamed columns
                return Header(len(names), skip + 1, row)
            if sum(bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", _plain(cell))) for cell in row) >= 2 and row[0][:1] != "#":
                return Header(len(names & set(numbers)), skip, numbers)
    headers = []
    for skip, row in enumerate(rows, 1):
        if row and _plain(row[0]) not in names:  # np.savetxt starts its header with "# "
            row = row[1:] if row[0] == "#" and len(row) > len(rows[-1]) else [row[0].removeprefix("# "), *row[1:]]
        headers.append(Header(len(names & set(map(_plain, row))), skip, row))
    return max(headers, key=_merit, default=Header(0, 0, []))


def _merit(header: Header) -> tuple[int, int]:
    return header.found, 0 if header.found else len(header.names)


def _chosen(table: pd.DataFrame, positions: list[int], wanted: Sequence[str], first_row: int) -> pd.DataFrame:
    """The wanted columns, without the rows that are wholly empty."""
    return (
        table.dropna(how="all").iloc[:, positions].set_axis(list(wanted), axis=1).pipe(lambda t: t.set_axis(t.index + first_row))
    )


def _read_text(path: Path, wanted: Sequence[str], labels: Sequence[str], decimal: str | None) -> Iterator[Chunk]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        start = file.read(1 << 16).rstrip(bytes(range(128, 256)))  # not to end within a character
    # Tables are not prose, so no encoding is ruled out for its looks: take the likeliest in which the names can be read.
    guesses = charset_normalizer.from_bytes(start, threshold=np.inf)
    guess = max(guesses, key=lambda g: sum(name.lower() in str(g).lower() for name in wanted), default=None)
    if guess is None:
        raise UserError("it is not a text table. Parquet and Excel files are told by their suffix")
    text = {"encoding": "utf-8" if guess.encoding == "ascii" else guess.encoding, "errors": "backslashreplace"}
    with opener(path, "rt", **text) as file:
        lines = [line.lstrip("\ufeff") for _, line in zip(range(HEAD_ROWS), file, strict=False)]
        if not "".join(lines).strip():
            raise UserError("the file is empty")
        heads = {
            s: [next(csv.reader([line.strip(" \n")], delimiter=s, skipinitialspace=True)) for line in lines] for s in SEPARATORS
        }
        separator, header = max(((s, _header(rows, wanted)) for s, rows in heads.items()), key=lambda way: _merit(way[1]))
        positions, width = _positions(header.names, wanted), len(header.names)
        numeric = {name: i for name, i in zip(wanted, positions, strict=True) if name not in labels}
        head = {name: [row[i] for row in heads[separator][header.skip :] if i < len(row)] for name, i in numeric.items()}
        mark = decimal or decimal_mark(head, points_may_group=separator == ";")
        file.seek(0)
        for _ in range(header.skip):
            file.readline()
        as_text = set(positions) - set(numeric.values())
        tables = pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            names=range(width + 1),  # one to spare, for a separator at the end of each line
            decimal="." if mark == separator else mark,
            dtype=dict.fromkeys(as_text, str),
            na_values={i: [""] if i in as_text else EMPTY for i in range(width + 1)},
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=CHUNK_ROWS,
            low_memory=False,
        )
        for table in tables:
            if not isinstance(table.index, pd.RangeIndex) or table[width].notna().any():
                row = table[width].first_valid_index() if isinstance(table.index, pd.RangeIndex) else 0
                raise UserError(f"row {row + header.skip + 1} has more cells than the table's {width} columns")
            yield Chunk(_chosen(table, positions, wanted, header.skip + 1), mark)


def _read_workbook(path: Path, wanted: Sequence[str], labels: Sequence[str], decimal: str | None) -> Iterator[Chunk]:
    sheets = pd.read_excel(path, sheet_name=None, header=None, engine="calamine", keep_default_na=False, na_values=[""])
    headers = {
        name: _header(sheet[:HEAD_ROWS].astype(object).fillna("").map(str).to_numpy().tolist(), wanted)
        for name, sheet in sheets.items()
    }
    if len(complete := [name for name, header in headers.items() if header.found == len(set(map(_plain, wanted)))]) > 1:
        raise UserError(f"the sheets {', '.join(map(repr, complete))} all have these columns; save those to be read as files")
    name, header = max(headers.items(), key=lambda sheet: _merit(sheet[1]))
    cells = _chosen(sheets[name][header.skip :], _positions(header.names, wanted), wanted, 1).infer_objects()
    head = {name: [cell for cell in cells[name][:HEAD_ROWS] if isinstance(cell, str)] for name in wanted if name not in labels}
    yield Chunk(cells, decimal or decimal_mark(head, points_may_group=False))


def _read_parquet(path: Path, wanted: Sequence[str], decimal: str | None) -> Iterator[Chunk]:
    with pyarrow.parquet.ParquetFile(path) as file:
        names, first_row = file.schema_arrow.names, 1
        chosen = [names[i] for i in _positions(names, wanted)]
        for batch in file.iter_batches(CHUNK_ROWS, columns=chosen):
            table = batch.select(chosen).rename_columns(list(wanted)).to_pandas(ignore_metadata=True)
            yield Chunk(table.set_axis(table.index + first_row), decimal or ".")
            first_row += len(table)


def read_table(path: Path, wanted: Sequence[str], labels: Sequence[str], decimal: str | None) -> Iterator[Chunk]:
    """The `wanted` columns, some rows at a time. Those among `labels` are not numbers, and are kept as they are spelled."""
    if not path.is_file():
        raise UserError("it is a folder; name the files in it" if path.is_dir() else "no such file")
    if not machine.has_room(size := path.stat().st_size):
        raise UserError(f"it holds {size / 1e9:,.1f} GB, and {machine.free_memory() / 1e9:,.1f} GB of memory is free")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from _read_parquet(path, wanted, decimal)
        elif path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            yield from _read_workbook(path, wanted, labels, decimal)
        else:
            yield from _read_text(path, wanted, labels, decimal)
    except (ValueError, OSError, EOFError, csv.Error, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise UserError(f"the file is damaged, or is not the table that its suffix says ({str(error).strip()})") from error
