"""The selector's reader against plain `generate`, and its steps against one group at a time.

    python benchmarks/selector_speed.py --out OUT

The plain reader gets the same prompts, sorted by length, in batches of 32. A second pass then
gives the true answers' log-probs. Neither reader has a cache.
"""

import time
from pathlib import Path

import numpy as np
import torch
from arguments import parser_with_out
from timed import measure_once, train_in_process

from lever_grpo.config.schema import LocalModel
from lever_grpo.config.selector import Prompting
from lever_grpo.models import pretrained
from lever_grpo.selector.data.sample_data import sample_rows
from lever_grpo.selector.prompts import PromptFormatter
from lever_grpo.selector.readers.decoding import PlainDecoder
from lever_grpo.selector.readers.local import LocalReader, ReaderTokenizer

READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, BATCH, NEW_TOKENS = 256, 32, 3


def compare_readers() -> str:
    """Time both readers on the same prompts, and describe their rates and agreement."""
    rows, rng = sample_rows(0)["train"], np.random.default_rng(0)
    formatter = PromptFormatter(
        Prompting(instruction="", template="{input}\nLabel: {answer}\n", max_new_tokens=None)
    )
    picks = rng.integers(len(rows), size=(PROMPTS, 3))
    requests = [formatter.request([rows[i], rows[j]], rows[query]) for i, j, query in picks]
    settings = LocalModel(kind="local", name=READER, dtype="auto", trust_remote_code=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    reader = LocalReader(settings, ReaderTokenizer(settings), NEW_TOKENS, device)
    model = pretrained.load("AutoModelForCausalLM", READER, dtype=reader.dtype).to(device)
    plain, readings, results = PlainDecoder(model, reader.decoder.stop), {}, {}

    began = time.perf_counter()
    reader.read(requests, readings.update)
    middle, jobs = time.perf_counter(), list(map(reader.tokens.tokenize, requests))
    order = sorted(range(PROMPTS), key=lambda i: len(jobs[i].prompt))
    for batch in np.reshape(order, (-1, BATCH)).tolist():
        results |= dict(zip(batch, plain([jobs[i] for i in batch]), strict=True))
    fast, slow = PROMPTS / (middle - began), PROMPTS / (time.perf_counter() - middle)
    same = sum(readings[i].text == reader._to_reading(results[i]).text for i in results)
    return (
        f"Prompts a second: {fast:.1f} against {slow:.1f}, {fast / slow:.1f} times as many. "
        f"{same} of {PROMPTS} answers are the same."
    )


def compare_steps(out: Path) -> str:
    """Time offline GRPO with a whole step in a pass and with one group, and describe the rates."""
    shared = "rce.epochs=0 grpo.epochs=15 grpo.group_size=8 collect.max_prompts=256 logger=none "
    shared += "data.max_val=1 data.max_test=1 optimizer.micro_batch_size="
    fast, slow = (
        measure_once(out / f"{size}.json", train_in_process, out / size, (shared + size).split())
        for size in ("256", "8")
    )
    rates = f"{1 / fast.seconds():.0f} against {1 / slow.seconds():.0f}"
    return f"Offline steps of 16 groups a second: {rates}."


def main() -> None:
    """Print the comparison of the readers, and that of the steps."""
    (out := parser_with_out(__doc__).parse_args().out).mkdir(parents=True, exist_ok=True)
    print(compare_readers(), compare_steps(out), sep="\n")


if __name__ == "__main__":
    main()
