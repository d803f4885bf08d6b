"""Running a sweep in this process, and reading its comparison."""

import csv

from tests.support.commands import command


def read(path):
    """Return the rows of a CSV file."""
    with path.open() as file:
        return list(csv.DictReader(file))


def table(folder):
    """Return the rows of a folder's comparison.csv, by arm."""
    return {row["arm"]: row for row in read(folder / "comparison.csv")}


def sweep(folder, *overrides):
    """Run a multirun into `folder`, and return its table."""
    command("train", "--multirun", "logger=none", *overrides, f"hydra.sweep.dir={folder}")
    return table(folder)


def compare(folder, *options):
    """Run `compare` on a folder, and return its table."""
    command("compare", folder, *options)
    return table(folder)
