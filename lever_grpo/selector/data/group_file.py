"""Reading the three shapes of Lever-Plus's JSON: beams, scored groups, and groups with a pool."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from lever_grpo.config.selector import SelectorData
from lever_grpo.data.files import check_version
from lever_grpo.data.records import BadRows
from lever_grpo.data.tables.json_files import read_json
from lever_grpo.errors import UserError
from lever_grpo.runtime import console
from lever_grpo.selector.data.stored import FILE_FIELDS, FORMAT_VERSION, Selection, StoredGroup
from lever_grpo.selector.rewards import Evidence

_Entry = Mapping[str, Any]  # a query's or a candidate's JSON object
_Pool = list[int] | None  # the bank ids that a query may pick from, if the file lists them


class GroupFile:
    """The JSON file of stored selections that `data.rollouts` names."""

    def __init__(self, settings: SelectorData) -> None:
        self.path = Path(str(settings.rollouts))
        self.settings = settings
        self.document = read_json(self.path, settings.encoding)
        if not isinstance(self.document, dict):
            raise UserError(f"{self.path}: expected a JSON object with query ids as its keys.")
        meta = self.document.get("_meta")
        self.meta = meta if isinstance(meta, dict) and "bank_fingerprint" in meta else {}
        if self.meta:
            check_version(self.meta, FORMAT_VERSION, self.path)
        self._dropped: Counter[str] = Counter()

    def groups(self, bank_size: int, shots: int) -> list[StoredGroup]:
        """Validate the file's entries, and return a group for each usable query, ordered by id."""
        bad, groups = BadRows(self.settings.skip_bad_rows), []
        for key in (key for key in self.document if not key.startswith("_")):
            try:
                groups.append(self._parse_group(key, self.document[key], bank_size, shots))
            except ValueError as error:
                bad.add(f"{self.path}, query {key}: {error}.")
        bad.report()
        for reason, count in self._dropped.items():
            console.warn(f"{self.path}: dropped {count} selections {reason}.")
        if not (groups := [group for group in groups if group.selections]):
            raise UserError(f"{self.path}: there are no usable groups.")
        return self._review_beam_scores(sorted(groups, key=lambda group: group.query))

    def _parse_group(self, key: str, entry: Any, bank_size: int, shots: int) -> StoredGroup:
        """Convert one query's entry to a group. Raise ValueError, with the cause, if it is bad."""
        [query] = _checked_ids([int(key) if key.isdecimal() else key], bank_size, "the key")
        if key != str(query) and str(query) in self.document:
            raise ValueError(f"it is a second entry for query {query}")
        if not isinstance(entry, dict) or not {"id_list", "pointer_candidates"} & set(entry):
            raise ValueError("it has neither id_list nor pointer_candidates")
        pool = entry.get("candidate_pool_ids")
        pool = None if pool is None else _checked_ids(pool, bank_size, "candidate_pool_ids")
        if "pointer_candidates" in entry:
            selections = self._parse_candidates(entry["pointer_candidates"], pool, bank_size)
        else:
            selections = _parse_beams(entry, query, bank_size)
        where, kept = f"{self.path}, query {key}", []
        for selection in selections:
            if len(set(selection.picks)) < len(selection.picks):
                raise ValueError(f"{selection.where} picks one id twice")
            if query not in selection.picks:
                kept.append(replace(selection, where=f"{where}, {selection.where}"))
        self._dropped += Counter({"that hold their own query": len(selections) - len(kept)})
        ids = pool or sorted({pick for selection in kept for pick in selection.picks})
        pool = [i for i in dict.fromkeys(ids) if i != query]
        if kept and len(pool) < shots:
            raise ValueError(f"its pool of {len(pool)} is smaller than selector.shots={shots}")
        return StoredGroup(query, pool, kept)

    def _parse_candidates(self, entries: Any, pool: _Pool, bank_size: int) -> list[Selection]:
        """Convert `pointer_candidates` to selections, dropping those that were not scored well."""
        if not isinstance(entries, list) or set(map(type, entries)) - {dict}:
            raise ValueError("pointer_candidates must be a list of objects")
        selections = []
        for number, entry in enumerate(entries, 1):
            where, mode = f"selection {number}", entry.get("vqa_eval_mode")
            if entry.get("eval_failed") or mode == "error":
                self._dropped["whose evaluation failed"] += 1
            elif mode == "fallback" and not self.settings.keep_fallback:
                self._dropped["scored by the fallback (data.keep_fallback=true keeps them)"] += 1
            else:
                picks = _pointer_ids(entry, pool, bank_size, where)
                selections.append(
                    Selection(picks[::-1], _parse_evidence(entry, where), where=where)
                )
        return selections

    def _review_beam_scores(self, groups: list[StoredGroup]) -> list[StoredGroup]:
        """Warn of beam scores that ascend or hardly differ, and rescale them if asked to."""
        beams = [scores for scores in map(_beam_scores, groups) if scores]
        if beams:
            console.say(f"{self.path}: a beam's score is its reward, so `reward=` does not apply.")
        elif self.settings.rescale_scores:
            raise UserError(f"data.rescale_scores is for beam scores, and {self.path} has none.")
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
        return list(map(_rescale_scores, groups)) if self.settings.rescale_scores else groups


def _parse_beams(entry: _Entry, query: int, bank_size: int) -> list[Selection]:
    """Convert an entry's `id_list` and `score_list` to a selection for each beam."""
    rows, scores = entry["id_list"], entry.get("score_list")
    if not isinstance(rows, list) or not isinstance(scores, list) or len(rows) != len(scores):
        raise ValueError("id_list and score_list must be lists of one length")
    scores = [_checked_number(score, "score_list") for score in scores]
    selections = []
    for number, (row, score) in enumerate(zip(rows, scores, strict=True), 1):
        *shown, last = _checked_ids(row, bank_size, f"beam {number}")
        if last != query or not shown:
            raise ValueError(f"beam {number} must be demonstrations and then the query's id")
        # Beams have no right or wrong, so the best of each group stands for a correct one.
        evidence = {"score": score, "correct": float(score == max(scores))}
        selections.append(Selection(tuple(shown[::-1]), evidence, where=f"beam {number}"))
    return selections


def _pointer_ids(entry: _Entry, pool: _Pool, bank_size: int, where: str) -> tuple[int, ...]:
    """Return the bank ids that a candidate picks. With a pool, its pointer indexes the pool."""
    name = f"the pointer of {where}"
    if pool is None:
        ids = entry.get("pointer_global") or entry.get("pointer")
        return tuple(_checked_ids(ids, bank_size, name))
    positions = _checked_ids(entry.get("pointer"), len(pool), f"{name}, into its pool,")
    ids = [pool[position] for position in positions]
    if (global_ids := entry.get("pointer_global")) not in (None, ids):
        raise ValueError(f"{name} names the ids {ids}, but its pointer_global is {global_ids}")
    return tuple(ids)


def _parse_evidence(entry: _Entry, where: str) -> Evidence:
    """Return the measurements stored with a candidate, from which its reward is computed."""
    evidence = {
        name: _checked_number(entry[field], f"{field} of {where}")
        for name, field in FILE_FIELDS.items()
        if entry.get(field) is not None
    }
    if "accuracy" in evidence:
        evidence.setdefault("correct", float(evidence["accuracy"] > 0))
    return evidence


def _checked_ids(values: Any, size: int, name: str) -> list[int]:
    """Return `values`, or raise ValueError unless it is a non-empty list of ids below `size`."""
    if not isinstance(values, list) or set(map(type, values)) != {int}:
        raise ValueError(f"{name} must hold whole numbers, and is {str(values)[:60]}")
    if outside := [value for value in values if not 0 <= value < size]:
        raise ValueError(f"{name} has {outside[0]}, which is out of range 0..{size - 1}")
    return values


def _checked_number(value: Any, name: str) -> float:
    """Return `value` as a float, or raise ValueError unless it is a number that float32 holds."""
    if not isinstance(value, int | float) or not abs(value) < 3e38:
        raise ValueError(f"{name} must be a finite number, and is {repr(value)[:60]}")
    return float(value)


def _beam_scores(group: StoredGroup) -> Sequence[float]:
    """Return the score of each beam in a group, or nothing if it holds no beams."""
    all_evidence = (selection.evidence or {} for selection in group.selections)
    return [evidence["score"] for evidence in all_evidence if "score" in evidence]


def _rescale_scores(group: StoredGroup) -> StoredGroup:
    """Return the group with its beam scores stretched to 0..1, unless they are all equal."""
    scores = _beam_scores(group)
    if not scores or min(scores) == max(scores):
        return group
    low, span = min(scores), max(scores) - min(scores)
    selections = [
        replace(beam, evidence={**(beam.evidence or {}), "score": (score - low) / span})
        for beam, score in zip(group.selections, scores, strict=True)
    ]
    return replace(group, selections=selections)
