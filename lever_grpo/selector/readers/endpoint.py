"""A model behind an OpenAI-compatible server as the reader."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from lever_grpo.config.schema import EndpointModel
from lever_grpo.errors import UserError
from lever_grpo.models.endpoint import Endpoint, NoAnswer, answer_in
from lever_grpo.selector.readers.protocol import OnReadings, Reading, Request, first_line

_CHAT_INSTRUCTION = "Continue the user's text with the missing answer alone, on one line."
_PROBE = "The old ferry left at dawn, and"
_NO_PROBABILITY = (
    "The reward needs the probability of the true answer, and {cause}. Use reward=hard_plus_soft."
)


class EndpointReader:
    """A `Reader` that sends each prompt to an OpenAI-compatible server.

    `with_probability` also scores the true answers, which needs the completions API with `echo`.
    """

    def __init__(
        self, settings: EndpointModel, max_new_tokens: int, with_probability: bool
    ) -> None:
        if with_probability and settings.api == "chat":
            raise UserError(_NO_PROBABILITY.format(cause="a chat endpoint can't score given text"))
        self.settings = settings
        self.max_new_tokens = max_new_tokens
        self.with_probability = with_probability
        self.endpoint = Endpoint(settings, "reader")

    @cached_property
    def identity(self) -> Mapping[str, object]:
        greedy = {"max_tokens": 16, "temperature": 0}
        return {
            "model": self.endpoint.model,
            "reply": self.endpoint.probe(self.settings.api, _CHAT_INSTRUCTION, _PROBE, **greedy),
            **self.settings.model_dump(include={"base_url", "api"}),
            "max_new_tokens": self.max_new_tokens,
            "with_probability": self.with_probability,
        }

    def read(self, requests: Sequence[Request], on_readings: OnReadings) -> None:
        indices = range(len(requests))
        self.endpoint.run_concurrently(
            lambda i: on_readings({i: self._read_request(requests[i])}), indices
        )

    def _read_request(self, request: Request) -> Reading:
        """Get the server's answer to one request and, if wanted, the true answers' probability."""
        prompt, probability = request.prompt, None
        if self.with_probability:
            total = sum(self._answer_probability(prompt, answer) for answer in request.answers)
            probability = min(total, 1.0)
        return Reading(first_line(self._complete(prompt)), probability)

    def _complete(self, prompt: str) -> str:
        """Return the server's greedy continuation of `prompt`, without any thinking before it."""
        options = {"max_tokens": self.max_new_tokens, "temperature": 0}
        if self.settings.api == "completions":
            text = self.endpoint.complete(prompt, stop=["\n"], **options).choices[0].text
            if text is None:
                raise NoAnswer("the reply has no text")
        else:
            choice = self.endpoint.chat(_CHAT_INSTRUCTION, prompt, **options)
            text = answer_in(choice, may_be_cut_off=True).lstrip()
        _, has_thought, answer = str(text).rpartition("</think>")
        if "<think>" in answer or (has_thought and not answer.strip()):
            raise NoAnswer("the reply ends before the model has thought and answered")
        return answer.lstrip() if has_thought else answer

    def _answer_probability(self, prompt: str, answer: str) -> float:
        """Return the probability of `answer` after `prompt`, from the server's echoed log-probs.

        The answer's tokens are counted from the end. `text_offset` is of no use: vLLM's counts the
        start token's name, and SGLang's is -1.
        """
        tokens, logprobs = self._echo(prompt + answer)
        count = _tokens_that_spell(answer, tokens)
        if count is None:
            prompt_tokens, _ = self._echo(prompt)
            pairs = enumerate(zip(tokens, prompt_tokens, strict=False))
            shared = next((i for i, (a, b) in pairs if a != b), len(prompt_tokens))
            count = len(tokens) - shared
        if count < 1:
            raise NoAnswer("the server's echo has no tokens for the true answer")
        return math.exp(sum(logprobs[-count:]))

    def _echo(self, text: str) -> tuple[list[str], list[float]]:
        """Return the tokens that the server splits a text into, and their log-probs."""
        cause = f"{self.settings.base_url} does not echo log-probs"
        no_logprobs = UserError(_NO_PROBABILITY.format(cause=cause))
        try:
            reply = self.endpoint.complete(text, max_tokens=1, echo=True, logprobs=1)
        except self.endpoint.openai.BadRequestError as error:
            is_unsupported = "echo" in str(error) or "logprobs" in str(error)
            raise no_logprobs if is_unsupported else error from None
        choice = reply.choices[0]
        tokens = (choice.logprobs and choice.logprobs.tokens) or []
        # Some servers generate no token where the model would end the text.
        end = len(tokens) - (reply.usage.completion_tokens if reply.usage else 1)
        if text not in choice.text or end < 1:
            raise no_logprobs
        return tokens[:end], choice.logprobs.token_logprobs[:end]


def _tokens_that_spell(answer: str, tokens: Sequence[str]) -> int | None:
    """Return how many of the last tokens hold the answer, or None if their texts don't show it.

    A token's text may lack its leading space, or stand for some of a character's bytes.
    """
    tail = ""
    for count, token in enumerate(reversed(tokens), 1):
        if len(tail := token + tail) >= len(answer):
            return count if answer.isascii() and tail.endswith(answer) else None
    return None
