"""Loading the labelled rows and the reader model that a selector's config names."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

import torch

from lever_grpo.config.schema import Data, EndpointModel
from lever_grpo.config.selector import SelectorConfig
from lever_grpo.data.records import BadRows
from lever_grpo.data.rows import Row
from lever_grpo.data.splits import Splits, data_changed_error, fingerprint, given_test
from lever_grpo.data.tables.sources import split_sources
from lever_grpo.data.unused_columns import check_columns
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.runs.migration.rows import read_splits
from lever_grpo.runtime import between_jobs, console
from lever_grpo.selector.data.labelled import read_rows
from lever_grpo.selector.data.sample_data import sample_rows
from lever_grpo.selector.data.sample_scenes import sample_scenes
from lever_grpo.selector.prompts import PromptFormatter
from lever_grpo.selector.readers.cached import CachedReader
from lever_grpo.selector.readers.endpoint import EndpointReader
from lever_grpo.selector.rewards import Reward, needs_probability

if TYPE_CHECKING:  # importing it takes seconds, and a bad file should be named before that
    from lever_grpo.rendering.renderer import Renderer
    from lever_grpo.selector.readers.local import ReaderTokenizer


class RowSources:
    """A loader of the selector's rows and of its reader.

    Each limits the other: rows must fit the reader's context, and the longest answer decides how
    many tokens the reader generates.
    """

    def __init__(self, config: SelectorConfig, reward: Reward, device: torch.device) -> None:
        self.config = config
        self.reward = reward
        self.device = device
        self.formatter = PromptFormatter(config.reader)
        self.has_images = bool(config.image_encoder.name)

    def splits(self) -> Splits[Row]:
        """Read the rows, and split them."""
        data = self.config.data
        splits = read_splits(self.config, self._read_rows)
        if not data.skip_bad_rows:  # only the images that are used need decoding
            self._rows_that_fit(list(splits))
        if len(splits.train) <= self.config.selector.shots:
            raise UserError(
                f"{data.train or 'The sample data'}: {len(splits.train)} training rows are left, "
                f"so a query's pool is smaller than the {self.config.selector.shots} picks."
            )
        return splits

    def test_rows(self, bank: Sequence[Row]) -> list[Row]:
        """Return the test rows for a finished run that was trained on `bank`."""
        data = self.config.data
        if not data.test:
            splits = self.splits()
            if fingerprint(splits.train) != fingerprint(bank):
                raise data_changed_error(data)
            return splits.test
        rows = read_rows(data.test, "test", data, with_image=self.has_images)
        rows = given_test(self._rows_that_fit(rows), data)
        if shared := {row.key for row in rows} & {row.key for row in bank}:
            console.warn(f"The selector was trained on {len(shared)} of these test rows.")
        return rows

    def reader(self, bank: Sequence[Row]) -> CachedReader:
        """Build the reader, behind its disk cache, with room for the longest answer in `bank`."""
        model = self.config.model
        answers = {self.formatter.gap + answer for row in bank for answer in row.answers}
        # One token more than the longest answer shows whether the reader stops there.
        length = self.config.reader.max_new_tokens or max(map(self._count_tokens, answers)) + 1
        if isinstance(model, EndpointModel):
            remote = EndpointReader(model, length, needs_probability(self.reward))
            return CachedReader(remote, self.config.cache_dir)
        from lever_grpo.selector.readers.local import LocalReader

        assert self._tokenizer is not None
        if self.has_images:
            from lever_grpo.selector.readers.vision import VisionReader

            vision = VisionReader(model, self._renderer, self._tokenizer, length, self.device)
            return CachedReader(vision, self.config.cache_dir)
        local = LocalReader(model, self._tokenizer, length, self.device)
        return CachedReader(local, self.config.cache_dir)

    def _read_rows(self, data: Data) -> dict[str, list[Row]]:
        """Read the user's rows, or generate sample data, and return each split's."""
        rows = {
            split: read_rows(source, split, data, with_image=self.has_images)
            for split, source in split_sources(data).items()
        }
        check_columns([*chain(*rows.values())], (), attrgetter("truth"), data)
        if data.train is None:
            console.say("No data.train: using generated sample data.")
            if self.has_images:
                rows = (
                    sample_scenes(self.config.cache_dir, data.seed, self.config.data.scenes) | rows
                )
            else:
                rows = sample_rows(data.seed, votes=self.config.data.sample == "votes") | rows
        if data.skip_bad_rows:  # skipping changes which rows there are to split
            rows = {split: self._rows_that_fit(rows[split]) for split in rows}
        return rows

    def _rows_that_fit(self, rows: list[Row]) -> list[Row]:
        """Return the rows that fit the reader's context, and treat the rest as bad rows.

        Any row can meet any other in a prompt, so each gets an equal part of the context. A row
        whose image can't be decoded is bad too.
        """
        if self._tokenizer is None:
            return rows
        room = self._tokenizer.context - self._count_tokens(self.formatter.instruction)
        rows_per_prompt = self.config.selector.shots + 1
        limit = (room - (self.config.reader.max_new_tokens or 0) - 2) // rows_per_prompt
        bad, kept = BadRows(self.config.data.skip_bad_rows), []
        processor = self._renderer.processor if self.has_images else None
        measures = processor.measure_all(rows, self.config.cache_dir) if processor else {}
        for row in rows:
            text = self.formatter.demonstration(row)
            measure = measures[row.media[0]] if processor else None
            count = measure.tokens if isinstance(measure, tuple) else 0
            if count + len(text.encode()) >= limit:  # a text with fewer bytes surely fits
                count += self._count_tokens(text)
            if isinstance(measure, str):  # why the image can't be used
                bad.add(f"{row.where}: {measure}.")
            elif count <= limit:
                kept.append(row)
            else:
                bad.add(
                    f"{row.where}: it has {count} tokens, and the reader's context leaves {limit} "
                    f"for each of a prompt's {rows_per_prompt} rows."
                )
        bad.report()
        return kept

    def _count_tokens(self, text: str) -> int:
        """Count a text's tokens for the reader.

        An endpoint's tokenizer is unknown, so bytes are counted: no token is shorter than a byte.
        """
        return len(text.encode()) if self._tokenizer is None else self._tokenizer.count(text)

    @cached_property
    def _renderer(self) -> "Renderer":
        """The chat renderer of a local reader that takes images."""
        from lever_grpo.selector.readers.vision import reader_renderer

        assert not isinstance(self.config.model, EndpointModel)
        return reader_renderer(self.config.model, self.config.media)

    @cached_property
    def _tokenizer(self) -> "ReaderTokenizer | None":
        """A local reader's tokenizer, or None for an endpoint."""
        if isinstance(self.config.model, EndpointModel):
            return None
        from lever_grpo.selector.readers.local import ReaderTokenizer

        model = self.config.model
        key = pretrained.identity(model.name), model.trust_remote_code
        return between_jobs.reused("tokenizer", key, lambda: ReaderTokenizer(model))
