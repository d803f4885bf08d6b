"""Whether NF4's loss on `experiment=math` comes from its rounded weights or from our 4-bit path.

    python benchmarks/nf4_loss.py --out OUT

bitsandbytes rounds the model's weights to NF4 and back, and the result trains as a float32 model.
A few steps under `model.quantization=nf4` should then repeat that run's first ones.
"""

from pathlib import Path

import torch
from arguments import parser_with_out
from runs import accuracies, print_table, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from lever_grpo.models.quantization import import_bitsandbytes
from lever_grpo.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS_REPEATED = 2  # after which the two learning-rate schedules part


@torch.no_grad()
def save_rounded(folder: Path) -> None:
    """Save the model with its layers' weights as NF4 holds them."""
    nf4 = import_bitsandbytes().functional
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = nf4.quantize_4bit(layer.weight, quant_type="nf4", compress_statistics=True)
            layer.weight.copy_(nf4.dequantize_4bit(*packed))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def main() -> None:
    """Train on the rounded weights, and print its accuracy and both runs' first steps."""
    out = parser_with_out(__doc__).parse_args().out
    if not (out / "rounded").exists():
        save_rounded(out / "rounded")
    common = ["experiment=math", "model.dtype=float32"]
    rounded = train(out / "float32", [*common, f"model.name={out}/rounded"])
    brief = [f"grpo.max_steps={STEPS_REPEATED}", "data.max_val=4", "data.max_test=4"]
    quantized = train(out / "nf4", [*common, "model.quantization=nf4", *brief])
    print_table({"float32 on rounded weights": accuracies([rounded], "grpo")})
    for run in (rounded, quantized):
        steps = RunFolder(run).logged_steps()[:STEPS_REPEATED]
        print(run.name, [(x["reward/mean"], round(x["grad_norm"], 5)) for x in steps])


if __name__ == "__main__":
    main()
