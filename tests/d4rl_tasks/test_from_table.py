"""The table command, on tables as people save them."""

import itertools
import sys

import numpy as np
import pandas as pd
import pytest

from d4rl_tasks import UserError, from_table, load_task
from d4rl_tasks.data import tables

COLUMNS = ["--observations", "Température", "level", "--actions", "speed", "--reward", "reward"]
KEYS = ["--episode", "unit", "--time", "time", "--terminal", "trip"]


@pytest.fixture
def table():
    """Two units, 20 hours each across midnight. The second trips at its last row."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "time": [*pd.date_range("2025-02-01 10:00", periods=20, freq="h")] * 2,
            "unit": ["Süd 1"] * 20 + ["Süd 2"] * 20,
            "Température": (1300 + rng.normal(size=40).cumsum()).round(2),
            "level": (2 + rng.random(40)).round(3),
            "speed": rng.integers(600, 3000, 40),
            "reward": -rng.random(40).round(4),
            "trip": np.arange(40) == 39,
        }
    )


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Run the command on tables, on their text, or on paths, and load what it wrote."""
    numbers = itertools.count()
    monkeypatch.setattr(tables, "CHUNK_ROWS", 16)

    def run(*sources, flags=(*COLUMNS, *KEYS)):
        paths = []
        for source in sources:
            paths.append(tmp_path / f"{next(numbers)}.csv")
            source = source.to_csv(index=False) if isinstance(source, pd.DataFrame) else source
            if isinstance(source, str | bytes):
                paths[-1].write_bytes(source.encode() if isinstance(source, str) else source)
            else:
                paths[-1] = source
        output = tmp_path / f"{next(numbers)}.npz"
        monkeypatch.setattr(sys, "argv", ["from_table", *map(str, paths), *flags, "--output", str(output)])
        from_table.main()
        return load_task("none", output)

    return run


def assert_steps(task, table, rows):
    """The task holds just these rows, each followed by the next."""
    rows, states = np.array(rows), table[["Température", "level"]].to_numpy(np.float32)
    expected = [states[rows], table[["speed"]].to_numpy()[rows], np.float32(table["reward"])[rows]]
    np.testing.assert_equal(list(task.transitions), [*expected, states[np.minimum(rows + 1, 39)], rows == 39])


def all_but(*rows):
    return np.delete(np.arange(40), [19, *rows])


def text(table, **options):
    return table.to_csv(index=False, **options)


SAVED = {
    "clean": text,
    "newest first": lambda t: t[::-1],
    "interleaved": lambda t: t.sort_values("time"),
    "a row twice": lambda t: pd.concat([t, t[5:6]]),
    "semicolons and decimal commas": lambda t: text(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: text(t, decimal=","),
    "thousands": lambda t: t.assign(Température=t["Température"].map("{:,.2f}".format)),
    "byte-order mark and CRLF": lambda t: text(t, lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16 and tabs": lambda t: text(t, sep="\t").encode("utf-16"),
    "Windows-1252": lambda t: text(t).encode("cp1252"),
    "odd text in UTF-8": lambda t: t.assign(unit="Feë Sädô-Façdälî 堪挂" + t["unit"]),
    "a title": lambda t: 'Export; 5" line, level\n\n' + text(t),
    "empty rows": lambda t: text(t).replace("\n", "\n\n,,,,,,\n", 5),
    "another case": lambda t: t.rename(columns=lambda name: f" {name.upper()} "),
    "a separator at each line's end": lambda t: text(t).replace("\n", ",\n").replace(",\n", "\n", 1),
    "step numbers": lambda t: t.assign(time=t.index % 20),
    "seconds with a decimal comma": lambda t: text(t.assign(time=t.index / 8), sep=";", decimal=","),
    "dates that can only be day first": lambda t: text(
        t.assign(time=t["time"] + pd.Timedelta(days=11)), date_format="%d/%m/%Y %H:%M"
    ),
    "UTC offsets": lambda t: t.assign(
        time=(t["time"] + pd.Timedelta(days=56)).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_tables_as_they_are_saved(way, table, convert):
    assert_steps(convert(SAVED[way](table)), table, all_but())


def test_parquet_xlsx_and_several_files(table, convert, tmp_path):
    table.set_index("time").to_parquet(tmp_path / "log.parquet")
    table.to_excel(tmp_path / "log.XLSX", startrow=2, engine="xlsxwriter")
    for sources in [tmp_path / "log.parquet"], [tmp_path / "log.XLSX"], [table[30:], table[:10], table[10:30]]:
        assert_steps(convert(*sources), table, all_but())


def test_files_that_each_start_their_clock_anew(table, convert):
    assert_steps(convert(table[:20], table[20:], flags=[*COLUMNS, *KEYS[2:]]), table, all_but())


def test_a_list_in_each_cell(table, convert, tmp_path):
    packed = table.assign(state=table[["Température", "level"]].to_numpy().tolist())
    packed.to_parquet(tmp_path / "log.parquet")
    for source in packed, tmp_path / "log.parquet":
        task = convert(source, flags=["--observations", "state", *COLUMNS[3:], *KEYS])
        assert_steps(task, table, all_but())
        assert task.data["columns"] == {"observations": ["state[0]", "state[1]"], "actions": ["speed"]}


@pytest.mark.parametrize("options", [{}, {"delimiter": ",", "header": "two lines\nof notes, 1, 2"}])
def test_columns_by_number(options, table, convert, tmp_path):
    np.savetxt(tmp_path / "log.txt", table.assign(unit=table.index // 20).iloc[:, 1:].to_numpy(float), **options)
    flags = "--episode 0 --observations 1 2 --actions 3 --reward 4 --terminal 5".split()
    assert_steps(convert(tmp_path / "log.txt", flags=flags), table, all_but())


def test_gaps_and_empty_cells_are_never_bridged(table, convert, capsys):
    holed = table.astype({"level": object})
    holed.loc[[10, 25, 30], "level"] = None, "Bad", -9999
    assert_steps(convert(holed.drop(5), flags=[*COLUMNS, *KEYS, "--missing", "Bad"]), table, all_but(4, 5, 9, 10, 24, 25, 29, 30))
    output = capsys.readouterr().out
    assert "episodes: 6 (1 end in a terminal, 1 at a gap in time)\nrows: 36 kept, 3 dropped (2 empty-cell, 1 sentinel)" in output
    assert f"action speed: {table['speed'].drop([5, 10, 25, 30]).min()} to " in output


@pytest.mark.parametrize(("name", "terminals"), [("done", 0), ("terminated", 2)])
def test_both_flags_on_a_row(name, terminals, table, convert):
    both = table.assign(**dict.fromkeys([name, "cut"], table.index % 20 == 19))
    assert convert(both, flags=[*COLUMNS, "--terminal", name, "--timeout", "cut"]).transitions.terminals.sum() == terminals


FAULTS = {
    "no column is named 'level'. The columns: 'time', 'unit'": lambda t: t.drop(columns="level"),
    "2 columns are named 'level'": lambda t: t.rename(columns={"trip": "level"}),
    "column 'level', row 5 holds 'Bad'": lambda t: t.assign(level=t["level"].astype(object).mask(t.index == 3, "Bad")),
    "column 'level', row 5 holds 'inf'": lambda t: t.assign(level=t["level"].mask(t.index == 3, np.inf)),
    "row 5 holds 65535.0 in column 'level'": lambda t: t.assign(level=t["level"].mask(t.index == 3, 65535)),
    "column 'trip', row 2 holds '2'": lambda t: t.assign(trip=2),
    "column 'speed' holds '.,...', which may be a fraction": lambda t: t.assign(speed=t["speed"].map("{:,}".format)),
    "column 'time' .* the day or the month first": lambda t: text(t, date_format="%d/%m/%Y %H:%M"),
    "row 2 and row 22 differ, at the same 'time'": lambda t: t.assign(unit="one"),
    "row 2 has more cells": lambda t: text(t).replace(".", ","),
    "row 42 holds the columns' totals": lambda t: pd.concat([t, t.iloc[:, 2:6].sum().to_frame().T]),
    "column 'level' has no values": lambda t: t.assign(level=None),
    "column 'unit' has no values": lambda t: t.assign(unit=None),
    "no rows": lambda t: t[:0],
    "the file is empty": lambda t: "",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message, table, convert, tmp_path):
    with pytest.raises(SystemExit, match=rf"0\.csv: .*{message}"):
        convert(FAULTS[message](table))
    assert not list(tmp_path.glob("*.npz"))


def test_what_is_ambiguous_can_be_settled(table, convert):
    saved = text(table.assign(speed=table["speed"].map("{:,}".format)), date_format="%d/%m/%Y %H:%M")
    assert_steps(convert(saved, flags=[*COLUMNS, *KEYS, "--decimal", ".", "--time-format", "%d/%m/%Y %H:%M"]), table, all_but())


def test_no_file_is_overwritten(table, convert, tmp_path):
    (tmp_path / "1.npz").write_text("mine")
    with pytest.raises(SystemExit, match="never overwritten"):
        convert(table)
    assert (tmp_path / "1.npz").read_text() == "mine"


def test_a_table_as_the_dataset_shows_the_command(table, tmp_path):
    table.to_csv(tmp_path / "log.csv")
    with pytest.raises(UserError, match=r"python -m d4rl_tasks\.from_table"):
        load_task("none", tmp_path / "log.csv")
