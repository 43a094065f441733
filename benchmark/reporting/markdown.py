"""Text, numbers and tables as Markdown."""

import re

import pandas as pd


def as_text(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", lambda match: f"\\{match[0]}", " ".join(str(text).split()))


def number(mean: float, std: float = float("nan"), low: float = float("nan"), high: float = float("nan")) -> str:
    """One decimal, or three digits where a user's rewards are too small for that."""
    style = ".3g" if 0 < abs(mean) < 0.1 else ".1f"
    spread = "" if pd.isna(std) else f" ± {std:{style}}"
    interval = "" if pd.isna(low) else f" [{low:{style}}, {high:{style}}]"
    return "" if pd.isna(mean) else f"{mean:{style}}{spread}{interval}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def notes(lines: list[str]) -> str:
    return "".join(f"- {as_text(line)}\n" for line in lines)
