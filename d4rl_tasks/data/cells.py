"""What a table's cells mean: numbers, lists of numbers, flags and times. What is ambiguous is refused by column."""

import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype
from pandas.tseries.api import guess_datetime_format

from d4rl_tasks.errors import UserError

EMPTY = ["", "-", "NaN", "nan", "-nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"]
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a fraction, or thousands


def _ambiguous(column: object, cell: str) -> UserError:
    return UserError(f"column {column!r} holds {cell!r}, which may be a fraction or thousands; give --decimal . or --decimal ,")


def refusal(cells: pd.Series, bad: pd.Series | np.ndarray, expected: str) -> UserError:
    row = int(np.argmax(bad))
    return UserError(f"column {cells.name!r}, row {cells.index[row]} holds {str(cells.iloc[row])[:60]!r}, not {expected}")


def decimal_mark(columns: Mapping[str, Sequence[str]], points_may_group: bool) -> str:
    """The mark that the file's first numbers use. 1,234 shows nothing; 0,25 and 1.234,5 do."""
    cells = [(column, cell.strip()) for column, texts in columns.items() for cell in texts]
    unclear = [(column, cell) for column, cell in cells if re.fullmatch(EITHER, cell) and (points_may_group or "," in cell)]
    fractions = (re.fullmatch(r"[-+]?[\d.,\s]*([.,])\d+([eE][-+]?\d+)?", c) for _, c in cells if not re.fullmatch(EITHER, c))
    marks = [match[1] for match in fractions if match and match[0].count(match[1]) == 1]
    if unclear and not marks:
        raise _ambiguous(*unclear[0])
    return max(".,", key=marks.count)


def _parse(cells: pd.Series, decimal: str, decimal_given: bool, missing: Sequence[str]) -> pd.Series:
    """Numbers from a column in which pandas found some text."""
    is_text = cells.map(type) == str if cells.dtype == object else cells.notna()  # noqa: E721
    text = cells[is_text].astype(str).str.normalize("NFKC").str.strip().str.replace("\u2212", "-")
    text = text.mask(text.isin([*EMPTY, *missing])).str.lower().replace(WORDS)
    group = "." if decimal == "," else ","
    grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{decimal}]\d*)?")
    if grouped.any() and not decimal_given and text[grouped].str.fullmatch(EITHER).all():
        raise _ambiguous(cells.name, text[grouped].iloc[0])
    text = text.mask(grouped, text.str.replace(f"[{group} ']", "", regex=True))
    stray = text.str.contains(group, regex=False)
    merged = cells.astype(object).mask(is_text, text.mask(stray, "?").str.replace(decimal, ".", regex=False))
    values = pd.to_numeric(merged, errors="coerce")
    if (bad := values.isna() & merged.notna()).any():
        raise refusal(
            cells, bad, f"a number with {decimal!r} as its decimal mark. If it stands for no value, give it to --missing"
        )
    return values


def _unpack(cells: pd.Series) -> np.ndarray:
    """A list in each cell, as Parquet stores it or as Python prints it."""
    lists = cells.dropna()
    if isinstance(lists.iloc[0], str):
        lists = lists.str.strip("[] ").str.replace(",", " ").str.split()
    sizes = lists.map(np.size)
    if (sizes != sizes.max()).any():
        raise refusal(lists, sizes != sizes.max(), f"a list of {sizes.max()} numbers")
    values = np.full((len(cells), sizes.max()), np.nan)
    try:
        values[cells.notna()] = np.array(lists.tolist(), np.float64).reshape(len(lists), -1)
    except (ValueError, TypeError) as error:
        raise UserError(f"column {cells.name!r} holds lists of something other than numbers ({error})") from error
    return values


def numbers(cells: pd.Series, decimal: str, decimal_given: bool, missing: Sequence[str]) -> np.ndarray:
    """float32 (rows, size), with NaN for an empty cell. `size` is 1 unless the cells hold lists."""
    if cells.dtype.kind in "mM":
        raise refusal(cells, cells.notna(), "a number")
    if is_numeric_dtype(cells) or cells.isna().all():
        values = cells.to_numpy(np.float64, na_value=np.nan)[:, None]
    elif isinstance(first := cells.dropna().iloc[0], np.ndarray) or re.match(r"\[\s*[-+.\d]", str(first)):
        values = _unpack(cells)
    else:
        values = _parse(cells, decimal, decimal_given, missing).to_numpy(np.float64, na_value=np.nan)[:, None]
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
        single[np.isin(single, pd.to_numeric(pd.Series(missing), errors="coerce").to_numpy(np.float32))] = np.nan
    if np.isinf(single).any():
        raise refusal(
            cells, np.isinf(single).any(axis=1), "a finite float32 number. If it stands for no value, give it to --missing"
        )
    return single


def _dates(text: pd.Series, time_format: str | None) -> pd.Series:
    """Day-first and month-first are both tried, and need not be told apart if the steps come out the same."""
    first = text.dropna().iloc[0]
    if time_format or re.match(r"\d{4}-\d\d-\d\d", first):
        formats: set[str | None] = {time_format or "ISO8601"}
    else:
        with warnings.catch_warnings(action="ignore"):
            formats = {guess_datetime_format(first, dayfirst) for dayfirst in {False, not first[:4].isdecimal()}}
    try:
        readings = [pd.to_datetime(text, format=form, utc=True, errors="coerce") for form in sorted(filter(None, formats))]
    except (ValueError, re.error) as error:
        raise UserError(f"--time-format {time_format!r}: {error}") from error
    readings.sort(key=lambda reading: -reading.count())
    if not readings or readings[0].count() < text.count():
        bad = text.notna() & (readings[0].isna() if readings else True)
        raise refusal(text, bad, "a time in a known form. Give its form, as in --time-format '%d/%m/%y %H:%M'")
    if readings[-1].count() == text.count() and (readings[0] - readings[-1]).nunique() > 1:
        raise UserError(
            f"column {text.name!r} holds dates such as {first!r}, which may have the day or the month first; "
            f"give --time-format {' or '.join(sorted(map(repr, formats)))}"
        )
    return readings[0]


def times(cells: pd.Series, decimal: str, decimal_given: bool, time_format: str | None) -> np.ndarray:
    """Times since the earliest, in any one unit, with NaN for an empty cell."""
    if not (is_numeric_dtype(cells) or is_datetime64_any_dtype(cells) or is_timedelta64_dtype(cells)):
        cells = cells.astype(str).str.strip().pipe(lambda text: text.mask(text.isin(EMPTY)))
        first = cells.dropna().iloc[0] if cells.count() else "0"
        if not time_format and re.fullmatch(r"[-+]?(\d{1,3}([., ]\d{3})+|\d*)([.,]\d*)?([eE][-+]?\d+)?", first):
            cells = _parse(cells, decimal, decimal_given, ())
        elif not time_format and re.fullmatch(r"(\d+ days?,? )?\d+:\d\d:\d\d(\.\d+)?", first):
            spans = pd.to_timedelta(cells, errors="coerce")
            if spans.count() < cells.count():
                raise refusal(cells, spans.isna() & cells.notna(), "a time like the first")
            cells = spans
        else:
            cells = _dates(cells, time_format)
    since = cells - cells.min()
    return (since if is_numeric_dtype(since) else since.dt.total_seconds()).to_numpy(np.float64, na_value=np.nan)


def ranks(labels: pd.Series) -> np.ndarray:
    """A number for each label, in the labels' order, numeric where they are numbers; -1 for an empty cell."""
    codes, distinct = pd.factorize(labels)
    names = pd.Series(distinct).astype(str).str.normalize("NFKC").str.strip()
    keys = pd.DataFrame({"number": pd.to_numeric(names, errors="coerce"), "name": names})
    order = keys.groupby(["number", "name"], dropna=False).ngroup().mask(names == "", -1)
    return np.append(order, -1)[codes]
