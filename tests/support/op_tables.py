"""The ops that the tables of lowerings list."""

import re
from pathlib import Path

FORMATS = Path(__file__).parents[2] / "src/formats"
ROW = r'^    \{"([\w. ]+)",'
UPDATE = r'^    update<.*>\("([\w ]*)", "([\w ]*)"'


def ops_in(paths, rows=(ROW,)):
    """Without their domains. A row may have several names."""
    tables = "".join(path.read_text() for path in paths)
    lists = [names for row in rows for match in re.finditer(row, tables, re.MULTILINE) for names in match.groups()]
    return {name.rpartition(".")[2] for name in " ".join(lists).split()}
