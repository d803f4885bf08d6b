"""Turning rows or embeddings into queries, each with its pool."""

from collections.abc import Sequence

from torch import Tensor

from lever_grpo.data.labelled import Row
from lever_grpo.errors import UserError
from lever_grpo.policies.selector.bank import Query, as_features, vector_keys
from lever_grpo.policies.selector.encoder import TextEncoder
from lever_grpo.policies.selector.pools import Pools


def queries_of_rows(rows: Sequence[Row], encoder: TextEncoder, pools: Pools) -> list[Query]:
    if not rows:
        return []
    features = encoder.of_rows(rows)
    found = pools.build(features[:, 0], [row.key for row in rows])
    return [
        Query(id=i, task=row.task, features=features[i], pool=found[i], row=row)
        for i, row in enumerate(rows)
    ]


def queries_of_embeddings(embeddings: Tensor, pools: Pools) -> list[Query]:
    features = as_features(embeddings[:, None])
    found = pools.build(features[:, 0], vector_keys(features[:, 0]))
    return [Query(id=i, features=features[i], pool=pool) for i, pool in enumerate(found)]


def check_pools(queries: Sequence[Query], shots: int) -> None:
    for query in queries:
        if len(query.pool) < shots:
            where = query.row.where if query.row else f"Query {query.id}"
            raise UserError(
                f"{where}: its pool of {len(query.pool)} is smaller than the {shots} picks. "
                "Lower selector.shots, or train on more distinct rows."
            )
