"""compare DIR... [--out DIR] [--split test]: which settings are better, and by how much."""

import argparse
import sys
from pathlib import Path

from lever_grpo.errors import UserError


def main() -> None:
    parser = argparse.ArgumentParser("lever-grpo compare", description=__doc__.partition(": ")[2])
    parser.add_argument("folders", nargs="+", metavar="DIR", help="of runs or sweeps")
    parser.add_argument("--out", type=Path, help="the one DIR by default, or else outputs/compare")
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--metric", help="a score of each example; accuracy by default")
    parser.add_argument("--baseline", metavar="ARM", help="the first by default")
    given = parser.parse_args()
    out = given.out or Path(given.folders[0] if len(given.folders) == 1 else "outputs/compare")

    from lever_grpo.commands.comparing import compare

    try:
        compare(given.folders, out.expanduser(), given.split, given.metric, given.baseline)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
