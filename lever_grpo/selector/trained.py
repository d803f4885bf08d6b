"""A trained selector, ready for use. `lever_grpo.load` returns one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lever_grpo.config.selector import MAX_SHOTS, SelectorConfig
from lever_grpo.data.media import paths_of
from lever_grpo.data.pictures import picture_of
from lever_grpo.data.rows import Row, plain_fields
from lever_grpo.engine.protocol import Request
from lever_grpo.errors import UserError
from lever_grpo.selector.bank import Query
from lever_grpo.selector.data.labelled import read_rows
from lever_grpo.selector.data.tensors import read_matrix
from lever_grpo.selector.encoder import TextEncoder
from lever_grpo.selector.policy import SelectorPolicy
from lever_grpo.selector.pools import Pools
from lever_grpo.selector.prompts import PromptFormatter
from lever_grpo.selector.queries import queries_from_embeddings, queries_from_rows
from lever_grpo.selector.sampler import SelectorSampler


@dataclass(frozen=True)
class Choice:
    """The demonstrations selected for one input, in prompt order: the most useful is last."""

    ids: list[int]  # rows of export/bank.jsonl, or of the embeddings that the run was given
    demonstrations: list[dict[str, Any]] | None  # each has `input`, `answer`, and any `images`
    prompt: str | None  # what the reader would be given


class TrainedSelector:
    """A finished run's selector, which picks demonstrations from its bank for new inputs."""

    def __init__(
        self, config: SelectorConfig, policy: SelectorPolicy, encoder: TextEncoder
    ) -> None:
        self._config = config
        self._policy = policy
        self._encoder = encoder
        self._rows = policy.bank.rows
        self._formatter = PromptFormatter(config.reader)
        self._has_images = bool(config.image_encoder.name)
        self._input_form = '{"question": ..., "image": ...}' if self._has_images else "texts"
        settings = config.selector
        self._pools = Pools(policy.bank, settings.pool, settings.pool_size, config.data.seed)

    def select(
        self, inputs: Sequence[Any] | Tensor | np.ndarray, shots: int | None = None
    ) -> list[Choice]:
        """Pick `shots` demonstrations greedily for each input.

        The inputs are of the kind that it was trained on: texts, dicts of "question" and "image",
        or the rows of a matrix of embeddings.
        """
        shots = self._config.selector.shots if shots is None else shots
        if not 1 <= shots <= MAX_SHOTS:
            raise UserError(f"shots must be from 1 to {MAX_SHOTS}, and is {shots}.")
        queries = (self._matrix_queries if self._rows is None else self._row_queries)(inputs, shots)
        sampler = SelectorSampler(self._policy, self._config.sampling.temperature, shots)
        picked = zip(queries, sampler.answer(map(Request, queries)), strict=True)
        return [self._choice(query, list(rollout.actions[::-1])) for query, [rollout] in picked]

    def predict_file(self, source: str, beside: Path | None = None) -> list[dict[str, Any]]:
        """Select for each row of a data file, or of a file of embeddings. `beside` is unused."""
        if self._rows is None:
            choices = self.select(read_matrix(Path(source)))
            return [{"input": i, "ids": choice.ids} for i, choice in enumerate(choices)]
        rows = read_rows(source, "test", self._config.data, False, self._has_images)
        return [
            {**plain_fields(row.written), "input": row.input, **paths_of(row.media)}
            | asdict(choice)
            for row, choice in zip(rows, self.select(rows), strict=True)
        ]

    def _row_queries(self, inputs: Any, shots: int) -> list[Query]:
        """Embed a list of texts, or of questions with images, and make a query of each."""
        if isinstance(inputs, str | dict):
            raise UserError(f"This selector takes a list of {self._input_form}.")
        rows = [self._parse_input(item, f"Input {number}") for number, item in enumerate(inputs, 1)]
        if not rows:
            return []
        return queries_from_rows(rows, self._encoder.embed_rows(rows), self._pools, shots)

    def _parse_input(self, item: Any, where: str) -> Row:
        """Convert one input to a row, or refuse it if it has the wrong form."""
        match item:
            case Row():
                return item
            case str() if not self._has_images:
                return Row(item, where=where)
            case {"question": str() as question, "image": image} if self._has_images:
                try:
                    return Row(question, where=where, media=(picture_of(image),))
                except ValueError as error:
                    raise UserError(f"{where}: {error}.") from None
        raise UserError(f"This selector takes a list of {self._input_form}.")

    def _matrix_queries(self, matrix: Any, shots: int) -> list[Query]:
        """Make a query of each row of a matrix of embeddings, [inputs, dim]."""
        dim = self._policy.bank.vectors.shape[1]
        if not isinstance(matrix, Tensor | np.ndarray) or tuple(matrix.shape[1:]) != (dim,):
            raise UserError(
                f"This selector was trained on embeddings, and takes [N, {dim}] of them."
            )
        embeddings = torch.as_tensor(matrix).detach().cpu().float()
        return queries_from_embeddings(embeddings, self._pools, shots)

    def _choice(self, query: Query, ids: list[int]) -> Choice:
        """Describe the picked ids, with their rows and the reader's prompt if the bank has text."""
        if self._rows is None or query.row is None:
            return Choice(ids, None, None)
        shown = [self._rows[i] for i in ids]
        pairs = [{"input": row.input, "answer": row.answer, **paths_of(row.media)} for row in shown]
        return Choice(ids, pairs, self._formatter.prompt(shown, query.row))
