"""A model behind an OpenAI-compatible server as the reader."""

import math
from collections.abc import Mapping, Sequence

from lever_grpo.config.schema import EndpointModel
from lever_grpo.errors import UserError
from lever_grpo.models.endpoint import Endpoint
from lever_grpo.tasks.selection.readers.protocol import Keep, Reading, Request, first_line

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
        self.endpoint = Endpoint(settings, "reader")
        self.client = self.endpoint.client

    @property
    def identity(self) -> Mapping[str, object]:
        return {
            **self.settings.model_dump(include={"name", "base_url", "api"}),
            "max_new_tokens": self.max_new_tokens,
            "with_probability": self.with_probability,
        }

    def read(self, requests: Sequence[Request], keep: Keep) -> None:
        self.endpoint.each(lambda i: keep({i: self._ask(requests[i])}), range(len(requests)))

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
        except self.endpoint.openai.BadRequestError as error:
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
