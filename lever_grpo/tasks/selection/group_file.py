"""Reading the three shapes of Lever-Plus's JSON: beams, scored groups, and groups with a pool."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from lever_grpo.config.selector import SelectorData
from lever_grpo.data.files import check_version
from lever_grpo.data.json_files import read_json
from lever_grpo.data.records import BadRows
from lever_grpo.errors import UserError
from lever_grpo.runtime import console
from lever_grpo.tasks.selection.rewards import Evidence
from lever_grpo.tasks.selection.stored import FILE_FIELDS, FORMAT_VERSION, Selection, StoredGroup


class GroupFile:
    def __init__(self, settings: SelectorData) -> None:
        self.path = Path(str(settings.rollouts))
        self.settings = settings
        self.document = read_json(self.path)
        if not isinstance(self.document, dict):
            raise UserError(f"{self.path}: expected a JSON object with query ids as its keys.")
        meta = self.document.get("_meta")
        self.meta = meta if isinstance(meta, dict) and "bank_fingerprint" in meta else {}
        if self.meta:
            check_version(self.meta, FORMAT_VERSION, self.path)
        self._dropped: Counter[str] = Counter()

    def groups(self, bank_size: int, shots: int) -> list[StoredGroup]:
        bad, groups = BadRows(self.settings.skip_bad_rows), []
        for key, entry in self.document.items():
            if key.startswith("_"):
                continue
            try:
                groups.append(self._group(key, entry, bank_size, shots))
            except ValueError as error:
                bad.add(f"{self.path}, query {key}: {error}.")
        bad.report()
        for reason, count in self._dropped.items():
            console.warn(f"{self.path}: dropped {count} selections {reason}.")
        groups = sorted((group for group in groups if group.selections), key=lambda g: g.query)
        if not groups:
            raise UserError(f"{self.path}: there are no usable groups.")
        return self._review_beam_scores(groups)

    def _group(self, key: str, entry: Any, bank_size: int, shots: int) -> StoredGroup:
        [query] = _ids([int(key) if key.isdecimal() else key], bank_size, "the key")
        if key != str(query) and str(query) in self.document:
            raise ValueError(f"it is a second entry for query {query}")
        if not isinstance(entry, dict) or not {"id_list", "pointer_candidates"} & set(entry):
            raise ValueError("it has neither id_list nor pointer_candidates")
        pool = entry.get("candidate_pool_ids")
        pool = None if pool is None else _ids(pool, bank_size, "candidate_pool_ids")
        if "pointer_candidates" in entry:
            found = self._scored(entry["pointer_candidates"], pool, bank_size)
        else:
            found = _beams(entry, query, bank_size)
        for one in found:
            if len(set(one.picks)) < len(one.picks):
                raise ValueError(f"{one.where} picks one id twice")
        kept = [one for one in found if query not in one.picks]
        self._dropped += Counter({"that hold their own query": len(found) - len(kept)})
        ids = pool or sorted({pick for one in kept for pick in one.picks})
        pool = [i for i in dict.fromkeys(ids) if i != query]
        if kept and len(pool) < shots:
            raise ValueError(f"its pool of {len(pool)} is smaller than selector.shots={shots}")
        where = f"{self.path}, query {key}"
        return StoredGroup(
            query, pool, [replace(one, where=f"{where}, {one.where}") for one in kept]
        )

    def _scored(self, entries: Any, pool: list[int] | None, bank_size: int) -> list[Selection]:
        if not isinstance(entries, list) or not all(isinstance(one, dict) for one in entries):
            raise ValueError("pointer_candidates must be a list of objects")
        found = []
        for number, entry in enumerate(entries, 1):
            where, mode = f"selection {number}", entry.get("vqa_eval_mode")
            if entry.get("eval_failed") or mode == "error":
                self._dropped["whose evaluation failed"] += 1
            elif mode == "fallback" and not self.settings.keep_fallback:
                self._dropped["scored by the fallback (data.keep_fallback=true keeps them)"] += 1
            else:
                picks = _pointer(entry, pool, bank_size, where)
                found.append(Selection(picks[::-1], _evidence(entry, where), where=where))
        return found

    def _review_beam_scores(self, groups: list[StoredGroup]) -> list[StoredGroup]:
        beams = [scores for scores in map(_beam_scores, groups) if scores]
        if beams:
            console.say(f"{self.path}: a beam's score is its reward, so `reward=` does not apply.")
        if self.settings.rescale_scores:
            if not beams:
                raise UserError(
                    f"data.rescale_scores is for beam scores, and {self.path} has none."
                )
            groups = list(map(_rescaled, groups))
        if sum(scores[0] < scores[-1] for scores in beams) > len(beams) / 2:
            console.warn(
                f"{self.path}: scores ascend, though the best beam should come first. "
                "Higher counts as better here, so negate them if they are losses."
            )
        spreads = [max(scores) - min(scores) for scores in beams]
        if spreads and median(spreads) < 0.01 and not self.settings.rescale_scores:
            console.warn(
                f"{self.path}: a group's scores typically differ by {median(spreads):.1g}, "
                "too little to learn from. data.rescale_scores=true stretches each group to 0..1."
            )
        return groups


def _beams(entry: Mapping[str, Any], query: int, bank_size: int) -> list[Selection]:
    rows, scores = entry["id_list"], entry.get("score_list")
    if not isinstance(rows, list) or not isinstance(scores, list) or len(rows) != len(scores):
        raise ValueError("id_list and score_list must be lists of one length")
    scores = [_number(score, "score_list") for score in scores]
    found = []
    for number, (row, score) in enumerate(zip(rows, scores, strict=True), 1):
        *shown, last = _ids(row, bank_size, f"beam {number}")
        if last != query or not shown:
            raise ValueError(f"beam {number} must be demonstrations and then the query's id")
        # Beams have no right or wrong, so the best of each group stands for a correct one.
        evidence = {"score": score, "correct": float(score == max(scores))}
        found.append(Selection(tuple(shown[::-1]), evidence, where=f"beam {number}"))
    return found


def _pointer(
    entry: Mapping[str, Any], pool: list[int] | None, bank_size: int, where: str
) -> tuple[int, ...]:
    if pool is None:
        ids = entry.get("pointer_global") or entry.get("pointer")
        return tuple(_ids(ids, bank_size, f"the pointer of {where}"))
    positions = _ids(entry.get("pointer"), len(pool), f"the pointer of {where}, into its pool,")
    ids = [pool[position] for position in positions]
    if entry.get("pointer_global") not in (None, ids):
        raise ValueError(
            f"the pointer of {where} names the ids {ids}, "
            f"but its pointer_global is {entry['pointer_global']}"
        )
    return tuple(ids)


def _evidence(entry: Mapping[str, Any], where: str) -> Evidence:
    evidence = {
        name: _number(entry[field], f"{field} of {where}")
        for name, field in FILE_FIELDS.items()
        if entry.get(field) is not None
    }
    if "accuracy" in evidence:
        evidence.setdefault("correct", float(evidence["accuracy"] > 0))
    return evidence


def _ids(values: Any, size: int, name: str) -> list[int]:
    if not isinstance(values, list) or not values or any(type(v) is not int for v in values):
        raise ValueError(f"{name} must hold whole numbers, and is {str(values)[:60]}")
    if outside := [value for value in values if not 0 <= value < size]:
        raise ValueError(f"{name} has {outside[0]}, which is out of range 0..{size - 1}")
    return values


def _number(value: Any, name: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < 3e38:  # in float32
        raise ValueError(f"{name} must be a finite number, and is {repr(value)[:60]}")
    return float(value)


def _beam_scores(group: StoredGroup) -> Sequence[float]:
    return [e["score"] for one in group.selections if "score" in (e := one.evidence or {})]


def _rescaled(group: StoredGroup) -> StoredGroup:
    scores = _beam_scores(group)
    if not scores or min(scores) == max(scores):
        return group
    low, span = min(scores), max(scores) - min(scores)
    selections = [
        replace(one, evidence={**(one.evidence or {}), "score": (score - low) / span})
        for one, score in zip(group.selections, scores, strict=True)
    ]
    return replace(group, selections=selections)
