"""The reader's prompt. The first pick is the most useful, so it stands next to the query."""

from collections.abc import Sequence

from lever_grpo.config.selector import Prompting
from lever_grpo.data.rows import Row
from lever_grpo.tasks.selection.readers.protocol import Request


class Prompter:
    def __init__(self, settings: Prompting) -> None:
        self.instruction = f"{settings.instruction}\n\n" if settings.instruction else ""
        self.template = settings.template
        opening = settings.template.partition("{answer}")[0]
        # Tokenizers join a space to the word after it, so that space belongs to the answer.
        self.opening = opening.rstrip(" ")
        self.gap = opening[len(self.opening) :]

    def demonstration(self, row: Row) -> str:
        return self.template.format(input=row.input, answer=row.answer)

    def prompt(self, demonstrations: Sequence[Row], query: Row) -> str:
        """`demonstrations` are in prompt order. A row's image comes before its text."""
        return ("<image>" if query.media else "").join(self._pieces(demonstrations, query))

    def _pieces(self, demonstrations: Sequence[Row], query: Row) -> tuple[str, ...]:
        shown = map(self.demonstration, demonstrations)
        return self.instruction, *shown, self.opening.format(input=query.input)

    def request(self, picks: Sequence[Row], query: Row) -> Request:
        return Request(
            prompt=self.prompt(picks[::-1], query),
            images=tuple(one for row in (*picks[::-1], query) for one in row.media),
            pieces=self._pieces(picks[::-1], query) if query.media else (),
            answers=tuple(self.gap + answer for answer in sorted(set(query.answers))),
            # A reader mostly copies an answer that it has just seen.
            guesses=tuple(self.gap + row.answer for row in picks[:2]),
        )
