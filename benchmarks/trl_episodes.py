"""A GRPO step of three-turn episodes, ours against TRL's, with one tool. Needs `pip install trl`.

    python benchmarks/trl_episodes.py --out OUT

TRL parses the calls of only those templates that it knows, so the model gets Qwen2.5's. A short SFT
first teaches it to make two calls and then answer, and both sides start from that model. They get
the same LoRA, precision, threads, prompts, limits and beta, and random rewards.
"""

import json
import random
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from statistics import fmean
from typing import Any

from arguments import parser_with_out
from own_code import random_reward
from runs import train
from shapes import BETA, OWN_CODE, TEXT_MODEL
from timed import Recorder, Timing, describe_machine, measure_once, train_steps_only
from trl_speed import format_timing
from trl_steps import common_settings, synchronised_time

from lever_grpo.rendering.turns import calling

PROMPTS, GROUP_SIZE, MAX_NEW_TOKENS, TEMPERATURE, TURNS = 2, 8, 192, 0.5, 3
HERE = Path(__file__).resolve()
EPISODES = [f"environment.tools=[{HERE}:double]", f"environment.max_turns={TURNS}"]
EPISODES += ["execution.isolation=none"]  # as under TRL


def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number to double.
    """
    return 2 * number


def make_row(number: int) -> dict[str, Any]:
    """Return a question that takes two calls, with its demonstration."""
    messages = []
    for value in (number, 2 * number):
        result = {"role": "tool", "name": "double", "content": str(double(value))}
        messages += [calling("double", {"number": value}), result]
    return {
        "prompt": [{"role": "user", "content": f"Double {number}, and then double the result."}],
        "completion": [*messages, {"role": "assistant", "content": f"It is {4 * number}."}],
    }


def cold_start(out: Path, rows: Path) -> Path:
    """Train the model that both sides start from, and return its folder."""
    template = distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")
    settings = f"""experiment=custom model.name={TEXT_MODEL} data.train={rows} logger=none
        chat.template={template} reward.functions=[{OWN_CODE}:random_reward]
        data.max_val=1 data.max_test=1 sampling.max_new_tokens={MAX_NEW_TOKENS} grpo.max_steps=0
        sft.max_steps=40 sft.prompts_per_step=2 sft.lr=2e-3 checkpoint.metric=last"""
    run, model = train(out / "sft", [*settings.split(), *EPISODES]), out / "model"
    if not model.exists():
        arguments = [f"run={run}", "merge=true", f"output={model}"]
        subprocess.run([sys.executable, "-m", "lever_grpo.export", *arguments], check=True)
    return model


def train_with_trl(
    model: Path, rows: Path, steps: int, micro_batch: int, recorder: Recorder
) -> None:
    """Train with TRL, and record each step's time, its sampling time and its calls."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    step = {}

    class Clock(TrainerCallback):
        """Records a step when it ends."""

        def on_train_begin(self, *_: object, **__: object) -> None:
            self.began = synchronised_time()

        def on_step_end(self, *_: object, **__: object) -> None:
            recorder.add_step(step | {"time/step": synchronised_time() - self.began})
            self.began = synchronised_time()

    class Trainer(GRPOTrainer):
        """TRL's trainer, with its episodes timed and counted."""

        def _generate(self, *arguments: Any, **options: Any) -> Any:
            began, result = synchronised_time(), super()._generate(*arguments, **options)
            roles = [[message["role"] for message in messages] for messages in result[3]]
            step["episode/turns"] = fmean(each.count("assistant") for each in roles)
            step["length/mean"] = fmean(map(sum, result[2]))
            step["time/sample"] = synchronised_time() - began
            return result

    settings = GRPOConfig(
        str(rows.with_name("trl")),
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_NEW_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        temperature=TEMPERATURE,
        **common_settings(TEXT_MODEL),
    )
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in json.loads(rows.read_text())])
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*\.[qkvo]_proj")
    options = {"peft_config": lora, "tools": [double], "callbacks": [Clock()]}
    Trainer(str(model), random_reward, settings, prompts, **options).train()


def format_side(name: str, timing: Timing) -> str:
    """Describe a side's step, with the work that its episodes came to."""
    turns, tokens = (
        fmean(x[key] for x in timing.steps[1:]) for key in ("episode/turns", "length/mean")
    )
    return f"{name}: {format_timing(timing)}; {turns:.2f} turns and {tokens:.0f} sampled tokens."


def main() -> None:
    """Print each side's step time, and their ratio."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="counted, after one warm-up step")
    parser.add_argument("--micro-batch", type=int, default=4, help="TRL's")
    args = parser.parse_args()
    out, steps = args.out.absolute(), args.steps + 1
    out.mkdir(parents=True, exist_ok=True)
    numbers = random.Random(0).sample(range(10, 250), 100)
    (rows := out / "rows.json").write_text(json.dumps(list(map(make_row, numbers))))
    model = cold_start(out, rows)
    settings = f"""experiment=custom model.name={model} data.train={rows} logger=none
        reward.functions=[{OWN_CODE}:random_reward] kl.beta={BETA} grpo.lr=1e-6
        data.max_val=1 data.max_test=1 grpo.max_steps={steps} grpo.prompts_per_step={PROMPTS}
        grpo.group_size={GROUP_SIZE} sampling.max_new_tokens={MAX_NEW_TOKENS}
        sampling.temperature={TEMPERATURE}"""
    ours = measure_once(
        out / "ours.json", train_steps_only, out / "ours", [*settings.split(), *EPISODES]
    )
    record = out / f"trl_{args.micro_batch}.json"
    theirs = measure_once(record, train_with_trl, model, rows, steps, args.micro_batch)
    print(describe_machine(), format_side("Ours", ours), format_side("TRL", theirs), sep="\n")
    print(f"TRL's time over ours: {theirs.seconds() / ours.seconds():.1f}")


if __name__ == "__main__":
    main()
