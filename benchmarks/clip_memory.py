"""Peak memory of `experiment=video_qa` on 200 clips and on 2,000.

    python benchmarks/clip_memory.py --out OUT

Every clip is checked before training, and both runs make the same few steps.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from timed import ours, timed

from lever_grpo.tasks.video_qa.sample_data import draw_clip

SHORT = "sft.max_steps=2 sft.prompts_per_step=1 grpo.max_steps=0 data.max_val=1 data.max_test=1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    (out := parser.parse_args().out.resolve()).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = [draw_clip(out / f"{number}.mp4", rng) for number in range(2000)]
    for count in (200, 2000):
        (file := out / f"rows{count}.json").write_text(json.dumps(rows[:count]))
        overrides = ["experiment=video_qa", f"data.train={file}", "logger=none", *SHORT.split()]
        timing = timed(out / f"timing{count}.json", ours, out / f"run{count}", overrides)
        print(f"{count} clips: {timing.gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
