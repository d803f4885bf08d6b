"""status [DIR...]: the runs and sweeps in these folders, with their state and time left."""

import argparse
import sys
from pathlib import Path

from lever_grpo.errors import UserError
from lever_grpo.runtime import console


def main() -> None:
    """Parse the command line, and list the runs and sweeps in the folders that it names."""
    parser = argparse.ArgumentParser("lever-grpo status", description=__doc__.partition(": ")[2])
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="by default, this folder, outputs and multirun",
    )
    args = parser.parse_args()

    from lever_grpo.sweeps.listing import status_table

    try:
        console.show_table(status_table(args.folders), numeric=False)
    except (UserError, OSError) as error:
        sys.exit(console.printable(f"Error: {error}"))


if __name__ == "__main__":
    main()
