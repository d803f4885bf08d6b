"""The `lever-grpo` script: `lever-grpo NAME ...` runs `python -m lever_grpo.NAME ...`."""

import importlib
import runpy
import sys

COMMANDS = ("train", "doctor", "collect", "evaluate", "predict", "export", "compare", "status")


def main() -> None:
    """Run the command that the first argument names, or else list the commands."""
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name not in COMMANDS:
        lines = [importlib.import_module(f"lever_grpo.{command}").__doc__ for command in COMMANDS]
        print("Usage: lever-grpo COMMAND", *lines, sep="\n  ")
        sys.exit(0 if name in ("-h", "--help") else f"Error: there is no command {name}.")
    del sys.argv[1]
    # It runs as the main module, since Lightning runs that again to start the other ranks.
    runpy.run_module(f"lever_grpo.{name}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
