"""Turning rows or embeddings into queries, each with its pool."""

from collections.abc import Sequence

from torch import Tensor

from lever_grpo.data.rows import Row
from lever_grpo.errors import UserError
from lever_grpo.selector.bank import Query, as_features, vector_keys
from lever_grpo.selector.pools import Pools


def queries_from_rows(
    rows: Sequence[Row], features: Tensor, pools: Pools, shots: int
) -> list[Query]:
    """Return a query for each row, given the rows' `features`, [rows, views, dim].

    Pools are built at first use. Raises `UserError` if one would be smaller than `shots`.
    """
    keys = [row.key for row in rows]
    for row, key in zip(rows, keys, strict=True):
        _check_pool_size(row.where, pools.size_for(key), shots)
    pool = pools.on_demand(features[:, 0], keys)
    return [
        Query(id=i, task=row.task, features=features[i], pool=pool, row=row)
        for i, row in enumerate(rows)
    ]


def queries_from_embeddings(embeddings: Tensor, pools: Pools, shots: int = 1) -> list[Query]:
    """Return a query for each row of precomputed `embeddings`, [queries, dim].

    Pools are built at first use. Raises `UserError` if one would be smaller than `shots`.
    """
    features = as_features(embeddings[:, None])
    keys = vector_keys(features[:, 0])
    for i, key in enumerate(keys):
        _check_pool_size(f"Query {i}", pools.size_for(key), shots)
    pool = pools.on_demand(features[:, 0], keys)
    return [Query(id=i, features=views, pool=pool) for i, views in enumerate(features)]


def _check_pool_size(where: str, size: int, shots: int) -> None:
    """Raise `UserError`, naming the query at `where`, if its pool has fewer than `shots` ids."""
    if size < shots:
        raise UserError(
            f"{where}: its pool of {size} is smaller than the {shots} picks. "
            "Lower selector.shots, or train on more distinct rows."
        )
