"""Concurrent requests to an OpenAI-compatible server, which may fail some or be down a while."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lever_grpo.config.schema import Server
from lever_grpo.errors import Unscorable, UserError
from lever_grpo.runtime import console, secrets, shutdown
from lever_grpo.runtime.extras import require
from lever_grpo.runtime.recurring_warning import RecurringWarning

Item = TypeVar("Item")
_Request = Callable[[Any], Any]  # sends one request through the client that it is given

_MALFORMED_REPLY_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds between tries during an outage; it doubles
_MAX_OUTAGES = 3  # that begin with one request, which may be what crashes the server


class NoAnswer(Exception):
    """The server replied, but its model gave no answer. The message says why."""


def answer_in(choice: Any, may_be_cut_off: bool = False) -> str:
    """Return the text of a chat reply, or raise `NoAnswer` if it is refused, cut off or null."""
    if refusal := getattr(choice.message, "refusal", None):
        raise NoAnswer(f"the model refused: {refusal}")
    if choice.finish_reason == "content_filter":
        raise NoAnswer("the server's content filter withheld the reply")
    if choice.finish_reason == "length" and not (may_be_cut_off and choice.message.content):
        raise NoAnswer("the reply was cut off at the limit of tokens")
    if choice.message.content is None:
        raise NoAnswer("the reply has no content")
    return str(choice.message.content)


class Endpoint:
    """A client of an OpenAI-compatible server, called `role` ("reader", say) in messages.

    The client retries, and honours `Retry-After`. The API key is read from the environment here,
    and is written nowhere.
    """

    def __init__(self, settings: Server, role: str) -> None:
        self.settings = settings
        self.role = role
        self.openai = require("openai", extra="endpoint")
        url = secrets.revealed(settings.base_url)
        self.is_openai = urlsplit(url)[:2] == ("https", "api.openai.com")
        variable = settings.api_key_env or ("OPENAI_API_KEY" if self.is_openai else "")
        secrets.declare(variable)
        self._api_key = os.environ.get(variable)
        account = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), self.openai.Omit())
        self._client = self.openai.OpenAI(
            base_url=url,
            api_key=self._api_key or "none",
            default_headers=None if self.is_openai else account,
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._subject = f"The {role} at {settings.base_url}"
        self._consecutive_failures = 0
        self._last_answered: _Request | None = None
        self._refused_options: dict[str, Exception] = {}
        self._warn_of_unscored = RecurringWarning()

    @cached_property
    def model(self) -> list[str | None]:
        """The model's name, and the weights that it stands for if the server lists them."""
        name = self.settings.name
        with suppress(self.openai.OpenAIError, *_MALFORMED_REPLY_ERRORS):
            listed = self._client.with_options(max_retries=0).models.list().data
            return [name, *(x.root for x in listed if x.id == name and x.root != name)]
        return [name]

    def probe(self, api: str, system: str, user: str, **options: Any) -> object:
        """Return the reply to a fixed request, which shows if another model takes the name."""
        client, name = self._client.with_options(max_retries=0), self.settings.name
        try:
            if api == "chat":
                messages = [{"role": "user", "content": f"{system}\n\n{user}"}]
                reply = client.chat.completions.create(model=name, messages=messages, **options)
            else:
                reply = client.completions.create(model=name, prompt=user, **options)
            choice = reply.choices[0]
            text = choice.message.content if api == "chat" else choice.text
            return reply.model, reply.system_fingerprint, text
        except (self.openai.OpenAIError, *_MALFORMED_REPLY_ERRORS) as error:
            return _status(error)

    def complete(self, prompt: str | list[int], **options: Any) -> Any:
        """Return the reply of the completions API."""
        body = {"prompt": prompt}
        return self._create(lambda client: client.completions, body, options)

    def chat(self, system: str, user: str, **options: Any) -> Any:
        """Return the chat API's choice."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        body = {"messages": messages}
        return self._create(lambda client: client.chat.completions, body, options).choices[0]

    def _create(self, api: _Request, body: dict[str, Any], options: dict[str, Any]) -> Any:
        """Send a request. An option that the model refuses is left out from then on.

        OpenAI's reasoning models refuse `max_tokens` and `temperature`.
        """
        # vLLM and its like would apply the penalty in a checkpoint's generation config.
        options = options if self.is_openai else {"repetition_penalty": 1.0} | options
        options = {name: options[name] for name in options if name not in self._refused_options}
        arguments = {"model": self.settings.name, "extra_body": options, **body}
        try:
            return self._send(lambda client: api(client).create(**arguments))
        except (self.openai.BadRequestError, self.openai.UnprocessableEntityError) as error:
            optional = [x for x in options if "messages" in body or x == "repetition_penalty"]
            refused = next((name for name in optional if _refuses(str(error), name)), None)
            if refused is None:
                raise
            if self._refused_options.setdefault(refused, error) is error:  # one thread warns
                console.warn(f"The {self.role} refuses {refused}, and is asked without it.")
        return self._create(api, body, options)

    def run_concurrently(self, send_request: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Call `send_request` on every item in a thread pool, and warn of the calls that failed.

        `send_request` stores its own reply, so an interruption loses none. Raises if the server
        refuses access, keeps failing, or is down for longer than `outage_timeout`.
        """
        pending = {index: partial(send_request, item) for index, item in enumerate(items)}
        failures: list[Exception] = []
        outages: Counter[int] = Counter()
        while outage := self._run_until_outage(pending, failures):
            index, error = outage
            outages[index] += 1
            if outages[index] == _MAX_OUTAGES:
                del pending[index]
                failures.append(error)
                self._count_failure(error)
        if failures:
            message = f"The {self.role} left {len(failures)} unscored: {self._quote(failures[-1])}"
            self._warn_of_unscored(message, len(failures))

    def _run_until_outage(
        self, pending: dict[int, Any], failures: list[Exception]
    ) -> tuple[int, Exception] | None:
        """Run the pending calls, and remove those that succeed or fail while the server is up.

        If it goes down, wait until it is back, and return the call that showed it with its error.
        """
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            futures = {pool.submit(call): index for index, call in pending.items()}
            for future in as_completed(futures):
                try:
                    future.result()
                    self._consecutive_failures = 0
                except (self.openai.OpenAIError, NoAnswer, *_MALFORMED_REPLY_ERRORS) as error:
                    if self._is_outage(error):
                        pool.shutdown(wait=False, cancel_futures=True)
                        self._wait_for_server(error)
                        for other, index in futures.items():
                            if not other.cancelled() and other.exception() is None:
                                pending.pop(index, None)
                        return futures[future], error
                    failures.append(error)
                    self._count_failure(error)
                del pending[futures[future]]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return None

    def _send(self, request: _Request) -> Any:
        reply = request(self._client)
        self._last_answered = request
        return reply

    def _is_outage(self, error: Exception) -> bool:
        """Return whether the error is the server's and not the request's: an old one fails too.

        A server that has never answered is not waited for, since its address may be wrong.
        """
        status = _status(error)
        is_passing = status in (404, 408, 429) or status >= 500  # a proxy may give 404
        is_passing |= isinstance(error, self.openai.APIConnectionError)
        return is_passing and self._last_answered is not None and not self._is_up()

    def _is_up(self) -> bool:
        """Return whether the server answers again the last request that it answered."""
        assert self._last_answered is not None
        try:
            self._last_answered(self._client.with_options(max_retries=0))
        except self.openai.OpenAIError as error:
            return _status(error) in (401, 403)  # waiting won't mend a key
        return True

    def _wait_for_server(self, error: Exception) -> None:
        """Return when the server is back, or raise `Unscorable` after `outage_timeout`."""
        limit, began, pause = self.settings.outage_timeout, time.monotonic(), _FIRST_PAUSE
        console.warn(
            f"{self._subject} has stopped answering: {self._quote(error)} "
            f"Waiting for up to outage_timeout={limit:g} seconds."
        )
        while (left := began + limit - time.monotonic()) > 0 and not shutdown.held_signals:
            time.sleep(min(pause, left))
            if self._is_up():
                console.say(f"The {self.role} is back after {time.monotonic() - began:.0f} s.")
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise Unscorable(
            f"{self._subject} is still down after {time.monotonic() - began:.0f} s: "
            f"{self._quote(error)} What it has answered so far is cached."
        ) from None

    def _count_failure(self, error: Exception) -> None:
        """Count a failed request, and raise if there is no point in sending more."""
        self._consecutive_failures += 1
        refused = _status(error) in (401, 403, 404)
        # A time-out, which is a subclass, may be the fault of one long prompt.
        unreachable = type(error) is self.openai.APIConnectionError or _status(error) in (502, 503)
        if unreachable and self._last_answered is None:
            raise Unscorable(f"{self._subject} can't be reached: {self._quote(error)}") from None
        # Time-outs end last, so a healthy server can give as many in a row as there are workers.
        if _status(error) in (401, 403) and not (self._api_key or self.settings.api_key_env):
            raise UserError(
                f"{self._subject} wants a key: {self._quote(error)} Name the variable that holds "
                f"it with {'judge' if self.role == 'judge' else 'model'}.api_key_env."
            ) from None
        if refused or self._consecutive_failures >= max(3 * self.settings.concurrency, 16):
            raise (UserError if refused else Unscorable)(
                f"{self._subject} keeps failing: {self._quote(error)} "
                "What it has answered so far is cached."
            ) from None

    def _quote(self, error: Exception) -> str:
        """Return the error's text for the user, shortened and with the API key hidden."""
        # Some servers quote the key in their errors.
        text = str(error).replace(self._api_key, "[key]") if self._api_key else str(error)
        prefix = "its reply can't be read: " if isinstance(error, _MALFORMED_REPLY_ERRORS) else ""
        return f"{prefix}{text[:300].rstrip('.')}."


def _status(error: Exception) -> int:
    """Return the HTTP status that caused the error, or 0 if none did."""
    return getattr(error, "status_code", 0)


def _refuses(message: str, option: str) -> bool:
    """Return whether a bad request's message says that the model does not take this option."""
    if option == "max_tokens":  # a prompt that is too long gets a message about it as well
        return option in message and "support" in message.lower()
    return option in message or (option == "response_format" and "json_schema" in message)
