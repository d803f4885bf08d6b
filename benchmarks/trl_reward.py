"""The reward that we and TRL reach in equal time on `experiment=math`. Needs `pip install trl`.

    python benchmarks/trl_reward.py --out OUT

Both get the same rows, rewards, adapter, precision, sampling, loss and schedule of the rate. Ours
makes all its steps, and TRL is stopped after as long. Only steps are timed, and no evaluation.
"""

import argparse
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from arguments import parser_with_out
from shapes import TEXT_MODEL
from timed import Recorder, Timing, describe_machine, measure_once, train_steps_only
from trl_steps import ADAPTED, common_settings, has_vllm, synchronised_time, vllm_settings

from lever_grpo.tasks.math import make_sample_data, math_answer, math_format

STEPS, PROMPTS, GROUP_SIZE = 50, 4, 8
RATE, TEMPERATURE, NEW_TOKENS = 3e-4, 0.7, 20
_LAST = 5  # steps, over which a reward is averaged


def train_with_trl(
    folder: Path, args: argparse.Namespace, limit: float, recorder: Recorder
) -> None:
    """Train with TRL until `limit` seconds have passed, and record each step's time and reward."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        """Records each step as it is logged."""

        def on_train_begin(self, *_: object, **__: object) -> None:
            self.began = self.step_began = synchronised_time()

        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            now = synchronised_time()
            if now - self.began > limit or "reward" not in logs:
                recorder.exit()
            recorder.add_step({"time/step": now - self.step_began, "reward/mean": logs["reward"]})
            self.step_began = now

    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in make_sample_data(0)["train"]
    ]
    settings = GRPOConfig(
        str(folder),
        max_steps=STEPS,
        seed=args.seed,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // args.micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        temperature=TEMPERATURE,
        learning_rate=RATE,
        lr_scheduler_type="linear",
        loss_type="dapo",
        logging_steps=1,
        **common_settings(TEXT_MODEL) | {"beta": 0.0} | (vllm_settings() if has_vllm() else {}),
    )
    rewards = [
        lambda completions, answer, **_: math_answer(completions, answer),
        lambda completions, **_: math_format(completions),
    ]
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=ADAPTED)
    trainer = GRPOTrainer(TEXT_MODEL, rewards, settings, Dataset.from_list(rows), peft_config=lora)
    trainer.add_callback(Clock())
    trainer.train()


def describe(timing: Timing, seconds: float) -> str:
    """Return the mean reward of the last steps that ended within this time, and their number."""
    ends = accumulate(step["time/step"] for step in timing.steps)
    rewards = [
        x["reward/mean"] for x, end in zip(timing.steps, ends, strict=True) if end <= seconds
    ]
    return f"{fmean(rewards[-_LAST:]):.2f} at step {len(rewards)}" if rewards else "no step yet"


def main() -> None:
    """Print both sides' reward, out of 2, after each quarter of our time."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's, in samples")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    overrides = f"""
        experiment=math logger=none seed={args.seed} grpo.max_steps={STEPS} grpo.lr={RATE}
        grpo.prompts_per_step={PROMPTS} grpo.group_size={GROUP_SIZE}
        sampling.temperature={TEMPERATURE} sampling.max_new_tokens={NEW_TOKENS}
    """.split()
    ours = measure_once(args.out / "ours.json", train_steps_only, args.out / "ours", overrides)
    total = sum(step["time/step"] for step in ours.steps)
    theirs = measure_once(args.out / "trl.json", train_with_trl, args.out / "trl", args, total)
    print(f"{describe_machine()}\n\n| seconds | ours | TRL |\n|---|---|---|")
    for seconds in (total * share for share in (0.25, 0.5, 0.75, 1)):
        print(f"| {seconds:.0f} | {describe(ours, seconds)} | {describe(theirs, seconds)} |")


if __name__ == "__main__":
    main()
