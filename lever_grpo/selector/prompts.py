"""The reader's few-shot prompt. The first pick is the most useful, so it is next to the query."""

from collections.abc import Sequence

from lever_grpo.config.selector import Prompting
from lever_grpo.data.rows import Row
from lever_grpo.selector.readers.protocol import Request


class PromptFormatter:
    """A formatter of few-shot prompts: an instruction, demonstrations, and the unanswered query.

    `gap` is the template's spaces before the answer, which begin the continuation of a prompt.
    """

    def __init__(self, settings: Prompting) -> None:
        self.instruction = f"{settings.instruction}\n\n" if settings.instruction else ""
        self.template = settings.template
        query_template = settings.template.partition("{answer}")[0]
        # Tokenizers join a space to the word after it, so that space belongs to the answer.
        self.query_template = query_template.rstrip(" ")
        self.gap = query_template[len(self.query_template) :]

    def demonstration(self, row: Row) -> str:
        """Return the template filled with a row's input and answer."""
        return self.template.format(input=row.input, answer=row.answer)

    def prompt(self, demonstrations: Sequence[Row], query: Row) -> str:
        """Return the prompt's text for `query`, with `demonstrations` in the order given.

        A row's image comes before its text, and is written as `<image>`.
        """
        return ("<image>" if query.media else "").join(self._pieces(demonstrations, query))

    def _pieces(self, demonstrations: Sequence[Row], query: Row) -> tuple[str, ...]:
        """Return the texts of the instruction, each demonstration, and the query."""
        texts = map(self.demonstration, demonstrations)
        return self.instruction, *texts, self.query_template.format(input=query.input)

    def request(self, picks: Sequence[Row], query: Row) -> Request:
        """Build the reader's request for `query`. `picks` are best first, and shown reversed."""
        return Request(
            prompt=self.prompt(picks[::-1], query),
            images=tuple(medium for row in (*picks[::-1], query) for medium in row.media),
            pieces=self._pieces(picks[::-1], query) if query.media else (),
            answers=tuple(self.gap + answer for answer in sorted(set(query.answers))),
            # A reader mostly copies an answer that it has just seen.
            guesses=tuple(self.gap + row.answer for row in picks[:2]),
        )
