"""`lever-grpo NAME ...` is `python -m lever_grpo.NAME ...`."""

import importlib
import runpy
import sys

COMMANDS = ("train", "doctor", "collect", "evaluate", "predict", "compare")


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name not in COMMANDS:
        lines = [importlib.import_module(f"lever_grpo.{one}").__doc__ for one in COMMANDS]
        print("Usage: lever-grpo COMMAND", *lines, sep="\n  ")
        sys.exit(0 if name in ("-h", "--help") else f"Error: there is no command {name}.")
    del sys.argv[1]
    # As the main module, since that is what Lightning runs again to start the other ranks.
    runpy.run_module(f"lever_grpo.{name}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
