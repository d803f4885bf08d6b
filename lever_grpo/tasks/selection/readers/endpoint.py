"""A model behind an OpenAI-compatible server as the reader."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from lever_grpo import console
from lever_grpo.config.schema import EndpointModel
from lever_grpo.errors import UserError
from lever_grpo.extras import require
from lever_grpo.tasks.selection.readers.protocol import Reading, Request, first_line

_MOST_FAILURES_IN_A_ROW = 16
_CHAT_INSTRUCTION = "Continue the user's text with the missing answer alone, on one line."
_NO_PROBABILITY = (
    "The reward needs the probability of the true answer, and {cause}. Use reward=hard_plus_soft."
)


class EndpointReader:
    def __init__(
        self, settings: EndpointModel, max_new_tokens: int, with_probability: bool
    ) -> None:
        if with_probability and settings.api == "chat":
            raise UserError(_NO_PROBABILITY.format(cause="a chat endpoint can't score given text"))
        self.settings = settings
        self.max_new_tokens = max_new_tokens
        self.with_probability = with_probability
        self.openai = require("openai", extra="endpoint")
        self.client = self.openai.OpenAI(
            base_url=settings.base_url,
            api_key=os.environ.get(settings.api_key_env) or "none",
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._has_answered = False

    @property
    def identity(self) -> Mapping[str, object]:
        return {
            **self.settings.model_dump(include={"name", "base_url", "api"}),
            "max_new_tokens": self.max_new_tokens,
            "with_probability": self.with_probability,
        }

    def read(self, requests: Sequence[Request]) -> Iterator[dict[int, Reading]]:
        failures: list[Exception] = []
        in_a_row = 0
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            futures = {pool.submit(self._ask, request): i for i, request in enumerate(requests)}
            for future in as_completed(futures):
                try:
                    reading = future.result()
                except (self.openai.OpenAIError, *_MALFORMED) as error:
                    failures.append(error)
                    in_a_row += 1
                    self._give_up_if_hopeless(error, in_a_row, len(requests))
                else:
                    in_a_row, self._has_answered = 0, True
                    yield {futures[future]: reading}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            console.warn(f"{len(failures)} prompts are not scored: {self._describe(failures[-1])}")

    def _give_up_if_hopeless(self, error: Exception, in_a_row: int, asked: int) -> None:
        refused = getattr(error, "status_code", None) in (401, 403, 404)
        never_answered = in_a_row == asked and not self._has_answered
        if refused or never_answered or in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise UserError(
                f"The reader at {self.settings.base_url} keeps failing: {self._describe(error)} "
                "What it has answered so far is cached."
            ) from None

    def _describe(self, error: Exception) -> str:
        if isinstance(error, _MALFORMED):
            return "its reply is not in the OpenAI format."
        # A server may quote the key that it refuses.
        return f"{str(error)[:300].rstrip('.')}.".replace(self.client.api_key, "[key]")

    def _ask(self, request: Request) -> Reading:
        probability = None
        if self.with_probability:
            probability = min(sum(self._score(request.prompt, one) for one in request.answers), 1.0)
        return Reading(first_line(self._answer(request.prompt)), probability)

    def _answer(self, prompt: str) -> str:
        options = {"model": self.settings.name, "max_tokens": self.max_new_tokens, "temperature": 0}
        if self.settings.api == "completions":
            reply = self.client.completions.create(prompt=prompt, stop=["\n"], **options)
            return str(reply.choices[0].text or "")
        turns = [
            {"role": "system", "content": _CHAT_INSTRUCTION},
            {"role": "user", "content": prompt},
        ]
        reply = self.client.chat.completions.create(messages=turns, **options)
        return str(reply.choices[0].message.content or "").lstrip()

    def _score(self, prompt: str, answer: str) -> float:
        """Have the server echo the text with its log-probs, and keep those of the answer."""
        cannot = UserError(
            _NO_PROBABILITY.format(cause=f"{self.settings.base_url} does not echo log-probs")
        )
        try:
            reply = self.client.completions.create(
                model=self.settings.name,
                prompt=prompt + answer,
                max_tokens=1,
                echo=True,
                logprobs=1,
            )
        except self.openai.BadRequestError as error:
            raise cannot if "echo" in str(error) or "logprobs" in str(error) else error from None
        choice = reply.choices[0]
        start = choice.text.find(prompt + answer)  # an echo may begin with a start token
        if start < 0 or choice.logprobs is None or not choice.logprobs.text_offset:
            raise cannot
        begins = choice.logprobs.text_offset
        spans = zip(
            begins, [*begins[1:], len(choice.text)], choice.logprobs.token_logprobs, strict=True
        )
        low, high = start + len(prompt), start + len(prompt + answer)
        return math.exp(sum(score for begin, end, score in spans if end > low and begin < high))


_MALFORMED = (AttributeError, IndexError, TypeError, ValueError)
