"""What SFT and GRPO each add in `experiment=tool_use`, and what is left with shuffled results.

python benchmarks/tool_accuracy.py --out OUT
"""

from arguments import parser_with_out
from runs import accuracies, evaluate, format_costs, print_table, train

SHUFFLED = "environment.factory=lever_grpo.tasks.tool_use:ShuffledRecords"


def main() -> None:
    """Train each seed, and print the accuracy at each stage."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    seeds = range(args.seeds)
    runs = [train(args.out / f"seed{n}", ["experiment=tool_use", f"seed={n}"]) for n in seeds]
    start, sft, grpo = (accuracies(runs, entry) for entry in ("start", "pretrain", "grpo"))
    shuffled = accuracies([evaluate(run, "shuffled", SHUFFLED) for run in runs], "grpo")
    print_table(
        {
            "start": start,
            "after SFT": sft,
            "after GRPO": grpo,
            "GRPO minus SFT, paired": grpo - sft,
            "after GRPO, with shuffled results": shuffled,
        }
    )
    print(f"\n{format_costs(runs)}")


if __name__ == "__main__":
    main()
