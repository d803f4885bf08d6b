"""compare DIR... [--out DIR] [--margin POINTS]: which settings are better, and by how much."""

import argparse
import sys
from pathlib import Path

from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def main() -> None:
    """Parse the command line, and compare the runs in the folders that it names."""
    parser = argparse.ArgumentParser("lever-grpo compare", description=__doc__.partition(": ")[2])
    parser.add_argument("folders", nargs="+", metavar="DIR", help="of runs, sweeps or evaluations")
    parser.add_argument("--out", type=Path, help="the one DIR by default, or else outputs/compare")
    parser.add_argument(
        "--split", choices=["val", "test"], help="by default, the rows that chose no checkpoint"
    )
    parser.add_argument(
        "--metric", help="any in summary.json, such as reward; by default avg@K or accuracy"
    )
    parser.add_argument("--set", metavar="NAME", help="one of the split's named sets")
    parser.add_argument("--task", metavar="NAME", help="one task of a mix")
    parser.add_argument("--mode", choices=["max", "min", "zero"], help="where the metric is best")
    parser.add_argument("--against", metavar="METRIC", help="plot the metric against this one")
    parser.add_argument("--tune", nargs="*", metavar="KEY", help="give each arm its best value")
    parser.add_argument(
        "--at", choices=["steps", "samples", "tokens", "seconds"], help="judge at an equal cost"
    )
    parser.add_argument("--rename", nargs=2, action="append", metavar=("ARM", "NAME"), default=[])
    parser.add_argument("--order", nargs="+", metavar="ARM", default=[], help="after the baseline")
    parser.add_argument("--baseline", metavar="ARM", help="the first by default")
    parser.add_argument("--margin", type=float, metavar="POINTS", help="the sweep's by default")
    args = parser.parse_args()
    if args.margin is not None and not args.margin > 0:
        parser.error("--margin has to be above 0")
    given = {key: getattr(args, key) for key in ("split", "metric", "baseline", "margin", "tune")}
    settings = {key: value for key, value in given.items() if value is not None}
    out = args.out or Path(args.folders[0] if len(args.folders) == 1 else "outputs/compare")

    from lever_grpo.commands.comparing import compare
    from lever_grpo.sweeps.comparison.options import Options

    options = Options(
        args.set, args.task, args.mode, args.at, args.against, dict(args.rename), args.order
    )
    try:
        compare(args.folders, out.expanduser(), options, **settings)
    except (UserError, OSError) as error:
        sys.exit(console.printable(f"Error: {error}"))


if __name__ == "__main__":
    main()
