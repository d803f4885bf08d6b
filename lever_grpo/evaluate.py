"""evaluate run=DIR [step=N] [data.test=FILE]: score a run, or a model, beside its baselines."""

from lever_grpo.commands.command_line import main
from lever_grpo.commands.evaluating import evaluate

if __name__ == "__main__":
    main(__doc__, "evaluate", evaluate)
