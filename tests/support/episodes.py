"""Tiny models that follow a script, and small environments for them to play in."""

import re
from concurrent.futures import Future
from dataclasses import replace
from importlib.metadata import distribution
from itertools import product

import torch

from lever_grpo.config.objects import providing
from lever_grpo.core.seeds import derive_seed
from lever_grpo.recipes import language
from lever_grpo.strategies.base import TrainStrategy
from tests.support.commands import composed
from tests.support.models import byte_tokenizer, save_causal
from tests.support.vision import noise

_QWEN_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_QWEN = ("<|endoftext|>", "<|im_end|>", "<|im_start|>"), (*_QWEN_TAGS, "<think>", "</think>")
_LLAMA_HEADERS = ("<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>")
# For each of TRL's copies of a real template: the family, its special tokens, and its other tags.
REAL_TEMPLATES = {
    "qwen2_5": ("Qwen2", *_QWEN),
    "qwen3": ("Qwen3", *_QWEN),
    "llama3_1": ("Llama", ("<|begin_of_text|>", "<|eot_id|>", *_LLAMA_HEADERS), ()),
}
ROWS = [{"prompt": [{"role": "user", "content": f"Add {i} up."}], "answer": i} for i in range(12)]


def real_template(name):
    """Return TRL's copy of a model's chat template."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_with_real_template(folder, name, **settings):
    """Save a tiny model with its family's own chat template and tags, and return its folder."""
    family, special, tags = REAL_TEMPLATES[name]
    tokenizer = byte_tokenizer(special)
    tokenizer.add_tokens(list(tags))
    tokenizer.chat_template = real_template(name)
    return save_causal(
        folder, family, tokenizer, head_dim=8, max_position_embeddings=8192, **settings
    )


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name="add", **arguments):
    """Return a call as Qwen's templates and chatml_tools write it."""
    fields = str({"name": name, "arguments": arguments}).replace("'", '"')
    return f"<tool_call>\n{fields}\n</tool_call>"


class Player:
    """A policy with its task and its environment, built as a run builds them."""

    def __init__(
        self, model, *overrides, rows=ROWS, tools=(), factory=None, rewards=(), agent=None
    ):
        objects = {each.__name__: each for each in (*tools, *rewards)} | {"rows": rows}
        line = ["experiment=custom", f"model.name={model}", "sampling.max_new_tokens=600"]
        line += ["data.train='fit:rows'"] * bool(rows)
        for key, functions in {"environment.tools": tools, "reward.functions": rewards}.items():
            names = ",".join(f"'fit:{function.__name__}'" for function in functions)
            line += [f"{key}=[{names}]"] * bool(functions)
        if factory:
            line, objects = [*line, "environment.factory='fit:made'"], objects | {"made": factory}
        if agent:
            line, objects = [*line, "environment.agent='fit:agent'"], objects | {"agent": agent}
        self.config = config = composed(*line, *overrides)
        with providing(objects):
            self.policy, self.task = language.build(config, torch.device("cpu"))
        language.calibrate(self.policy, self.task)
        self.renderer, self.strategy = self.policy.renderer, TrainStrategy(self.policy, config)
        self.runner = language.make_runner(config, self.policy, self.task)

    def play(self, *replies, examples=1, count=1):
        """Return groups of episodes with these replies, each a text or a function of its row."""
        sampler, examples = self.runner.sampler, self.task.train[:examples]
        rows = {
            derive_seed(seed, index, turn): (turn, seed * count + index)
            for seed, index, turn in product(
                range(len(examples)), range(count), range(len(replies))
            )
        }

        def scripted(request):
            turn, row = rows[request.seed]
            tokens = self.spelled(replies[turn](row) if callable(replies[turn]) else replies[turn])
            room = request.prompt.room(self.config.sampling.max_new_tokens)
            scoring = type(sampler).submit(
                sampler, replace(request, count=0, to_score=[tokens[:room]])
            )
            reply = Future()
            ended = {"truncated": len(tokens) > room}
            scoring.add_done_callback(
                lambda _: (
                    reply.cancelled() or reply.set_result([replace(scoring.result()[0], **ended)])
                )
            )
            return reply

        sampler.submit = scripted if replies else sampler.submit
        try:
            return self.runner.rollouts(examples, count, range(len(examples)))
        finally:
            del sampler.submit

    def episode(self, *replies):
        """Return one episode with these replies."""
        return self.play(*replies)[0][0].episode

    def spelled(self, text):
        """Tokenise a reply letter by letter, as tokenising its text again would not."""
        pieces = re.findall(r"</?[\w|]+>|.", text, re.S)
        tokens = [token for piece in pieces for token in self.renderer.encode_escaped(piece)]
        return (*tokens, self.renderer.end_ids[0])


class Echo:
    """A game of three turns, which pays for each reply that ends in an e."""

    def reset(self, seed):
        self.replies = []
        return f" Round {seed % 100}."

    def on_reply(self, messages):
        self.replies.append(messages[-1]["content"])
        return None if len(self.replies) == 3 else f"You wrote {len(self.replies[-1])} letters."

    def get_reward(self):
        return sum(reply.endswith("e") for reply in self.replies) / 3


class Gallery(Echo):
    """The same game, with another image in each observation."""

    def reset(self, seed):
        return [{"type": "text", "text": super().reset(seed)}, self._image(seed % 5)]

    def on_reply(self, messages):
        text = super().on_reply(messages)
        return text and [self._image(len(self.replies[-1])), {"type": "text", "text": text}]

    def _image(self, seed):
        return {"type": "image", "image": noise(seed)}


def counted(environments, completions):
    """Reward nothing, after checking that each episode's own environment has come with it."""
    for game, messages in zip(environments, completions, strict=True):
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        assert game.replies == replies[: len(game.replies)]
    return [0.0] * len(completions)


# A random model ends its turn at one of these letters, after a few tokens.
GAME = (
    "experiment=custom",
    "environment.factory=tests.support.episodes:Echo",
    "execution.isolation=none",  # a worker would have to import torch for this file
    "environment.max_observation_tokens=64",
    "sampling.stop=[a,e,o,i,t,s,n,r]",
    "sampling.max_new_tokens=160",
    "data.max_val=4",
    "data.max_test=4",
    "grpo.group_size=4",
    "grpo.prompts_per_step=3",
    "grpo.lr=0.01",
)
