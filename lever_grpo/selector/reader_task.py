"""The task of selecting demonstrations for labelled rows, scored by a reader's answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from PIL.Image import Image

from lever_grpo.config.selector import SelectorConfig
from lever_grpo.core.rollouts import Group, GroupedRollouts, Prediction, RewardResult
from lever_grpo.core.seeds import SeededGlobals, digest
from lever_grpo.data.pictures import Picture
from lever_grpo.data.rows import Row
from lever_grpo.data.splits import Splits, fingerprint
from lever_grpo.episodes.runner import Runner
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Policy
from lever_grpo.runtime import console, ranks
from lever_grpo.selector import answers
from lever_grpo.selector.bank import Bank, Query
from lever_grpo.selector.data.group_file import GroupFile
from lever_grpo.selector.data.stored import Selection, StoredGroup, write_groups
from lever_grpo.selector.encoder import TextEncoder
from lever_grpo.selector.pools import Pools
from lever_grpo.selector.prompts import PromptFormatter
from lever_grpo.selector.proposals import Picks, propose
from lever_grpo.selector.queries import queries_from_rows
from lever_grpo.selector.readers.cached import CachedReader
from lever_grpo.selector.readers.protocol import Reading
from lever_grpo.selector.rewards import Evidence, Reward, compute_reward, reward_identity
from lever_grpo.tasks.protocol import Predictor, Task


@dataclass(frozen=True)
class GradedReply:
    """The reader's output for one selection, and the measures that its reward is computed from."""

    output: str | None  # both None if the reader failed
    evidence: Evidence | None


class ReaderTask(Task[Query]):
    """Queries whose selections are rewarded by how well a reader answers when it is shown them.

    The training queries are the bank's own rows, in the same order.
    """

    baselines_are_costly = True

    def __init__(
        self,
        config: SelectorConfig,
        splits: Splits[Row],
        bank: Bank,
        encoder: TextEncoder,
        reader: CachedReader,
        reward: Reward,
    ) -> None:
        assert bank.rows is not None
        self.config, self.bank, self.reader, self.reward = config, bank, reader, reward
        self.rows, self.encoder, self.leaks = bank.rows, encoder, splits.leaks
        self._group_limit: int | None = None
        self.shots = config.selector.shots
        self.formatter = PromptFormatter(config.reader)
        self.pools = Pools(bank, config.selector.pool, config.selector.pool_size, config.data.seed)
        self.train = queries_from_rows(splits.train, bank.features, self.pools, self.shots)
        self.val, self.test = (
            queries_from_rows(rows, encoder.embed_rows(rows), self.pools, self.shots)
            if rows
            else []
            for rows in (splits.val, splits.test)
        )
        self.fingerprint = splits.fingerprint
        self.scored_by = f"from the answers of {config.model.name}"
        if config.data.rollouts and self.train:
            file = GroupFile(config.data)
            self._groups, self.brings_groups = self._load_groups(file), True
            self.fingerprint = digest(self.fingerprint, file.document)[:16]

    def compute_rewards(
        self, examples: Sequence[Query], rollouts: GroupedRollouts, seeds: Sequence[int] = ()
    ) -> list[list[RewardResult]]:
        groups = zip(examples, rollouts, strict=True)
        pairs = [(query, rollout.actions) for query, group in groups for rollout in group]
        replies = iter(self._read_and_grade(pairs, "Reading"))
        results = []
        for group, seed in zip(rollouts, seeds or [query.id for query in examples], strict=True):
            with SeededGlobals("reward", seed):
                results.append([compute_reward(self.reward, next(replies).evidence) for _ in group])
        return results

    def graders(self) -> dict[str, object]:
        config = self.config
        images = config.media.model_dump(exclude={"cache_gb"}) if config.image_encoder.name else {}
        reader = self.reader.reader.identity["model"], config.reader.model_dump(), images
        reward = reward_identity(config.reward)
        return {"accuracy": reader, "probability": reader, "reward": (reader, reward)}

    def rows_hash(self, examples: Sequence[Query]) -> str:
        return fingerprint(list(map(_row, examples)))

    def stored_groups(self) -> list[Group]:
        return self._groups

    def evaluate(
        self, policy: Policy[Query], runner: Runner[Query], examples: Sequence[Query]
    ) -> list[Prediction]:
        picks = [rollout.actions for rollout in runner.greedy(examples)]
        return self._predictions(examples, picks)

    def baselines(self) -> Mapping[str, Predictor[Query]]:
        return {"random": self._random_baseline, "similarity": self._similarity_baseline}

    def collect(self) -> list[StoredGroup]:
        """Propose selections for the training queries, and have the reader score them.

        The budget of prompts is spread over as many queries as it allows, which teaches the most.
        """
        grpo, budget = self.config.grpo, self.config.collect.max_prompts
        size = grpo.group_size or min(max(budget // len(self.train), 2), grpo.full_group_size)
        wanted = self.train[: max(budget // size, 1)]
        queries = wanted[: self._group_limit]
        self.stored_share = len(queries) / len(wanted)
        console.say(
            f"Stored groups: {size} selections for {len(queries)} of {len(self.train)} queries."
        )
        return ranks.split(lambda share: self._collect(share, size), queries)

    def write(self, groups: Sequence[StoredGroup], path: Path) -> None:
        """Write collected groups to a file, with the settings and the bank that they belong to."""
        meta = {
            "bank_fingerprint": fingerprint(self.rows),
            "data": self.config.data.model_dump(exclude_none=True),
            "model": self.config.model.name,
            "reader": self.config.reader.model_dump(),
        }
        write_groups(path, groups, meta)

    def set_cache_dir(self, folder: Path) -> None:
        self._cache_file = folder / "groups.json"

    def limit_stored_groups(self, limit: int) -> None:
        self._group_limit = limit

    def other_media(self, example: Query) -> Query | None:
        if not (media := _row(example).media):
            return None
        row = replace(_row(example), media=(media[0].inverted(),))
        return replace(example, row=row, features=self.encoder.embed_rows([row])[0])

    def pictures(self, example: Query, prediction: Prediction) -> list[Image]:
        """Return the images in the reader's order: the demonstrations', and then the query's."""
        rows = [*(self.rows[i] for i in prediction.actions[::-1]), _row(example)]
        return [image.load() for row in rows for image in row.media if isinstance(image, Picture)]

    @cached_property
    def _groups(self) -> list[Group]:
        """The stored groups, which are collected on first use and then read from a file.

        A resumed run needs that file, since a reader that is asked again may answer differently.
        """
        if not ranks.on_rank_zero(self._cache_file.exists):
            groups = self.collect()
            ranks.on_rank_zero(lambda: self.write(groups, self._cache_file))
        data = self.config.data.model_copy(update={"rollouts": str(self._cache_file)})
        return self._load_groups(GroupFile(data))

    def _load_groups(self, file: GroupFile) -> list[Group]:
        """Read a file's groups and compute their rewards. Refuse one made for other rows."""
        if not file.meta:
            raise UserError(
                f"{file.path}: its ids need the tensor they refer to, data.embeddings=."
            )
        if file.meta["bank_fingerprint"] != fingerprint(self.rows):
            raise UserError(
                f"{file.path} was collected on other training rows. Give the same data settings "
                f"as then: {file.meta.get('data')}."
            )
        groups = []
        with SeededGlobals(self.config.seed):
            for stored in file.groups(len(self.bank), self.shots):
                query = replace(self.train[stored.query], pool=torch.tensor(stored.pool))
                groups.append(stored.to_group(query, self.reward))
        return groups

    def _collect(self, queries: Sequence[Query], size: int) -> list[StoredGroup]:
        """Propose `size` selections for each of these queries, and have the reader score them."""
        methods, seed = self.config.collect.methods, self.config.data.seed
        proposed = {q: propose(q, self.bank, methods, size, self.shots, seed) for q in queries}
        pairs = [(query, picks) for query in queries for picks in proposed[query]]
        replies = iter(self._read_and_grade(pairs, "Collecting"))
        return [
            StoredGroup(
                query.id,
                query.pool.tolist(),
                [Selection(picks, next(replies).evidence, how) for picks, how in by_picks.items()],
            )
            for query, by_picks in proposed.items()
        ]

    def _random_baseline(self, queries: Sequence[Query]) -> list[Prediction]:
        """Predict with demonstrations drawn at random."""
        picks = [tuple(self.pools.random(_row(query).key, self.shots)) for query in queries]
        return self._predictions(queries, picks)

    def _similarity_baseline(self, queries: Sequence[Query]) -> list[Prediction]:
        """Predict with the demonstrations whose embeddings are nearest to each query's."""
        vectors = torch.stack([query.features[0] for query in queries])
        nearest = self.pools.nearest(vectors, [_row(query).key for query in queries], self.shots)
        return self._predictions(queries, list(map(tuple, nearest)))

    def _predictions(self, queries: Sequence[Query], picks: Sequence[Picks]) -> list[Prediction]:
        """Score one selection for each query, and describe each as a prediction."""
        pairs = list(zip(queries, picks, strict=True))
        predictions = []
        for (query, ids), reply in zip(pairs, self._read_and_grade(pairs, "Reading"), strict=True):
            with SeededGlobals("reward", query.id):
                reward = compute_reward(self.reward, reply.evidence).reward
            evidence = reply.evidence or {}
            scores = {key: evidence[key] for key in ("accuracy", "probability") if key in evidence}
            details = {
                "input": _row(query).input,
                **_row(query).source,
                "answers": list(_row(query).answers),
                "demonstrations": [[self.rows[i].input, self.rows[i].answer] for i in ids[::-1]],
                "output": reply.output,
            }
            scores = {} if reward is None else {"reward": reward, **scores}
            predictions.append(Prediction(query.id, query.task, list(ids), scores, details))
        return predictions

    def _read_and_grade(
        self, pairs: Sequence[tuple[Query, Picks]], title: str
    ) -> list[GradedReply]:
        """Have the reader answer each query after its picks. `title` labels the progress bar."""
        prompts = [([self.rows[i] for i in picks], _row(query)) for query, picks in pairs]
        readings = self.reader.read([self.formatter.request(*prompt) for prompt in prompts], title)
        return [_grade(reading, row) for reading, (_, row) in zip(readings, prompts, strict=True)]


def _grade(reading: Reading | None, row: Row) -> GradedReply:
    """Compare what the reader wrote with the row's answers."""
    if reading is None:
        return GradedReply(None, None)
    accuracy = answers.accuracy(reading.text, row.answers)
    evidence = {
        "correct": float(accuracy > 0),
        "accuracy": accuracy,
        "relevance": answers.relevance(reading.text, row.answers),
    }
    if reading.probability is not None:
        evidence["probability"] = reading.probability
    return GradedReply(reading.text, evidence)


def _row(query: Query) -> Row:
    """Return a query's row, which every query of this task has."""
    assert query.row is not None
    return query.row
