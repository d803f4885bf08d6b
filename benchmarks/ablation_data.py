"""Write the TREC files of the ablations: few training rows, and enough held-out ones to resolve.

    python benchmarks/ablation_data.py path/to/trec --out trec

TREC's 500 test rows can't show that two arms are the same within 1.5 points. So training rows that
no run trains or validates on are added to them.
"""

import csv
import random
from pathlib import Path

from arguments import parser_with_out

TRAIN_ROWS, VAL_ROWS, EXTRA_TEST_ROWS = 480, 200, 1800


def read_labels(path: Path) -> dict[str, str]:
    """Return the label of each distinct question in a file."""
    with path.open(encoding="utf-8", newline="") as file:
        return {row["text"]: row["label"] for row in csv.DictReader(file)}


def main() -> None:
    """Shuffle the training file, and cut the three splits from it and from the test file."""
    parser = parser_with_out(__doc__)
    parser.add_argument("trec", type=Path, help="a folder with train.csv and test.csv")
    args = parser.parse_args()
    test = read_labels(args.trec / "test.csv")
    rows = [row for row in read_labels(args.trec / "train.csv").items() if row[0] not in test]
    random.Random(0).shuffle(rows)
    unused = rows[TRAIN_ROWS + VAL_ROWS :]
    splits = {
        "train": rows[:TRAIN_ROWS],
        "val": rows[TRAIN_ROWS : TRAIN_ROWS + VAL_ROWS],
        "test": [*test.items(), *unused[:EXTRA_TEST_ROWS]],
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        with (args.out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *split])


if __name__ == "__main__":
    main()
