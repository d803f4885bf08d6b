"""The counted memory of a run against its measured peak, on a CPU, with answers of 1,024 tokens.

    python benchmarks/memory_check.py --out OUT execution.memory_gb=4

The run is SmolLM2-135M's, for two steps of 1 prompt x 4 samples, under the overrides given.
"""

from arguments import parser_with_out
from shapes import SHAPES, TEXT_MODEL, write_rows
from timed import measure_once, train_steps_only

from lever_grpo.commands.memory_count import count_memory
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.parse import parse
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.runs.folder import RunFolder


def main() -> None:
    """Train in a new process, count the same config, and print both peaks."""
    parser = parser_with_out(__doc__)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    shape, rows, run = SHAPES["very_long_answer"], args.out / "rows.json", args.out / "run"
    args.out.mkdir(parents=True, exist_ok=True)
    write_rows(rows, shape, TEXT_MODEL, 4)
    overrides = [*shape.overrides(TEXT_MODEL, rows, 2), "trainer=cpu", *args.overrides]
    measured = measure_once(args.out / "peak.json", train_steps_only, run, overrides).gigabytes
    config = parse(RunFolder(run).record()["config"])
    assert isinstance(config, LanguageConfig)
    count = count_memory(config, ModelSource(config, None), shape.prompt_tokens)
    counted = max(count.gigabytes.values())
    print(f"Counted {counted:.2f} GB, measured {measured:.2f} GB: {measured / counted - 1:+.0%}.")


if __name__ == "__main__":
    main()
