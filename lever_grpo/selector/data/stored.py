"""Selections that a reader has scored, and the file that `collect` keeps them in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lever_grpo.core.rollouts import Group, RewardResult, Rollout
from lever_grpo.data.files import write_json
from lever_grpo.errors import UserError
from lever_grpo.selector.bank import Query
from lever_grpo.selector.rewards import Evidence, Reward, compute_reward

FORMAT_VERSION = 1
FILE_FIELDS = {  # each field of the evidence, and its name in a group file
    "correct": "vqa_correct",
    "accuracy": "vqa_acc_score",
    "probability": "vqa_gt_prob",
    "relevance": "vqa_rel_score",
}


@dataclass(frozen=True)
class Selection:
    """One choice of demonstrations for a query, with the evidence of how the reader did with it."""

    picks: tuple[int, ...]  # bank ids, best first: the reverse of the file's prompt order
    evidence: Evidence | None  # a beam has `score`, its reward; None if the reader failed
    method: str = ""  # the heuristic that proposed it
    where: str = ""  # its place in the file, for error messages


@dataclass(frozen=True)
class StoredGroup:
    """A query's scored selections, with the bank ids of the query and of its pool."""

    query: int
    pool: list[int]
    selections: list[Selection]

    def to_group(self, query: Query, reward: Reward) -> Group:
        """Return the selections as a training group of `query`, with results from `reward`."""
        rollouts = [Rollout(selection.picks) for selection in self.selections]
        results = [_compute_reward(selection, reward) for selection in self.selections]
        return Group(query, rollouts, results)


def _compute_reward(selection: Selection, reward: Reward) -> RewardResult:
    """Apply `reward` to a selection's evidence, or use its stored score if it is a beam."""
    evidence = selection.evidence
    if evidence is not None and "score" in evidence:
        return compute_reward(lambda beam: {"score": beam["score"]}, evidence)
    try:
        return compute_reward(reward, evidence)
    except KeyError as error:
        usable_reward = "hard_plus_soft" if "accuracy" in (evidence or {}) else "hard_only"
        hint = f" Try reward={usable_reward}." if "correct" in (evidence or {}) else ""
        field = FILE_FIELDS.get(error.args[0], error.args[0])
        message = f"{selection.where}: the reward needs {field}, which is missing.{hint}"
        raise UserError(message) from None


def write_groups(path: Path, groups: Iterable[StoredGroup], meta: Mapping[str, Any]) -> None:
    """Write the groups to `path` in Lever-Plus's JSON format, with `meta` under `_meta`."""
    document: dict[str, Any] = {"_meta": {"format_version": FORMAT_VERSION, **meta}}
    for group in groups:
        entries = [
            {
                "pointer": [group.pool.index(pick) for pick in reversed(selection.picks)],
                "pointer_global": selection.picks[::-1],
                "gen_method": selection.method,
                "eval_failed": selection.evidence is None,
                **{FILE_FIELDS[name]: value for name, value in (selection.evidence or {}).items()},
            }
            for selection in group.selections
        ]
        document[str(group.query)] = {
            "candidate_pool_ids": group.pool,
            "pointer_candidates": entries,
        }
    write_json(path, document, indent=None)
