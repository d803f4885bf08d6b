"""The demonstrations that a selector picks from, and the queries that it picks for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.core.lazy import Lazy
from lever_grpo.core.rollouts import Example
from lever_grpo.data.rows import Row
from lever_grpo.selector.encoder import TextEncoder


@dataclass(frozen=True, eq=False, kw_only=True)
class Query(Example):
    """An input to pick demonstrations for, with its embeddings and its pool of candidates.

    A view is the encoder's embedding at one of its layers.
    """

    features: Tensor  # [views, dim]; the first view, of unit length, measures similarity
    pool: Lazy[Tensor] = Lazy()  # [candidates]: ids in the bank
    row: Row | None = None


@dataclass(frozen=True, eq=False)
class Bank:
    """All the demonstrations that a selector can pick, as embeddings of inputs and answers."""

    features: Tensor  # [bank, views, dim], like a query's
    answer_codes: Tensor  # [distinct answers, dim]
    answer_ids: Tensor  # [bank]: each demonstration's row of `answer_codes`
    rows: Sequence[Row] | None  # None when the user gave embeddings and no text
    text_dim: int | None = None  # where a vector's image part begins, if it has one

    def __len__(self) -> int:
        return len(self.features)

    @property
    def vectors(self) -> Tensor:
        """The unit vectors that similarity is measured with, [bank, dim]."""
        return self.features[:, 0]

    def keys(self) -> list[str]:
        """Return a hash of each demonstration's content. Duplicates have equal keys."""
        return vector_keys(self.vectors) if self.rows is None else [row.key for row in self.rows]


def bank_from_rows(rows: Sequence[Row], encoder: TextEncoder) -> Bank:
    """Build a bank from labelled rows, by embedding their inputs and their distinct answers."""
    answer_to_id = {answer: i for i, answer in enumerate(sorted({row.answer for row in rows}))}
    features, codes = encoder.embed_rows(rows), _whiten(encoder.embed(list(answer_to_id))[:, 0])
    image_dim = features.shape[-1] - codes.shape[-1]
    return Bank(
        features=features,
        answer_codes=F.pad(codes, (0, image_dim)),
        answer_ids=torch.tensor([answer_to_id[row.answer] for row in rows]),
        rows=rows,
        text_dim=codes.shape[-1] if image_dim else None,
    )


def bank_from_embeddings(embeddings: Tensor) -> Bank:
    """Build a bank from precomputed embeddings, [bank, dim], with no text and no answers."""
    count, dim = embeddings.shape
    answer_ids = torch.zeros(count, dtype=torch.long)
    return Bank(as_features(embeddings[:, None]), torch.zeros(1, dim), answer_ids, rows=None)


def as_features(embeddings: Tensor) -> Tensor:
    """Scale embeddings, [items, views, dim], to unit length along the last axis."""
    return F.normalize(embeddings, dim=-1)


def vector_keys(vectors: Tensor) -> list[str]:
    """Return a hash of the bytes of each row of `vectors`, [rows, dim], to find duplicates."""
    return [hashlib.sha256(vector.tobytes()).hexdigest()[:24] for vector in vectors.numpy()]


def _whiten(answers: Tensor) -> Tensor:
    """Whiten the distinct answers' embeddings, [answers, dim], to unit length.

    Labels such as `card_arrival` and `card_delivery` embed almost alike, and they are the very ones
    to tell apart. Up to `dim` answers end up equally far from one another.
    """
    centred = (answers - answers.mean(0)).double()
    left, singular_values, right = torch.linalg.svd(centred, full_matrices=False)
    significant = singular_values > 1e-4 * answers.norm()
    return F.normalize(left[:, significant] @ right[significant], dim=-1).float()
