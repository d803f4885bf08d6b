"""The scheduler and the pool, under the real sampler, with a stand-in for the model."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lever_grpo.engine.local.decoders import PagedDecoder
from lever_grpo.engine.local.draw import Drawn
from lever_grpo.engine.local.sampler import LocalSampler
from lever_grpo.engine.protocol import Request
from lever_grpo.errors import UserError
from lever_grpo.models.tuning import CPU
from lever_grpo.policies.language.media_encoder import ExpandedPrompts
from lever_grpo.policies.memory_plan import SamplingLimits
from lever_grpo.rendering.tokens import Rendered
from tests.support.commands import composed

END, PAGE, LIMIT = 0, 4, 14
DECODING = composed("experiment=custom", f"sampling.max_new_tokens={LIMIT}").sampling


class StandIn:
    """A model whose next token is a hash of all that it reads in a row's pages, and of its uniform.

    A slot holds a hash of all tokens up to its own, as keys do. So a page that is shared wrongly,
    written over or not filled changes the tokens.
    """

    def __init__(self, limits, steps):
        self.limits = limits
        self.tuning = replace(CPU, page_size=PAGE, steps_between_checks=steps)
        self.cache = SimpleNamespace(page_size=PAGE, reserve=lambda *_: None, release=self.release)
        self.slots = {}
        self.computed = 0

    def awake(self):
        return nullcontext()

    def release(self):
        self.slots = {}

    def prefill(self, prefills):
        for prefill in prefills:
            for index, token in [*enumerate(prefill.sequence.keys())][prefill.start :]:
                self.write(prefill.sequence, index, token)
                self.computed += 1
            for fork in prefill.forks:
                for offset in range(PAGE):
                    source = self.slots.get((prefill.sequence.pages[-1], offset))
                    self.slots[fork.pages[-1], offset] = source
        sequences = [x for prefill in prefills for x in (prefill.sequence, *prefill.forks)]
        return sequences, self.drawn([[self.next_token(x, x.length)] for x in sequences])

    def decode(self, sequences, steps):
        assert len(sequences) <= self.limits.rows
        rows = [[sequence.tokens[-1]] for sequence in sequences]
        for step in range(steps):
            for sequence, tokens in zip(sequences, rows, strict=True):
                self.write(sequence, sequence.length + step - 1, tokens[-1])
                tokens.append(self.next_token(sequence, sequence.length + step))
        return self.drawn([tokens[1:] for tokens in rows])

    def write(self, sequence, index, token):
        before = self.read(sequence, index)
        self.slots[sequence.pages[index // PAGE], index % PAGE] = hash((*before, token))

    def read(self, sequence, length):
        return [self.slots[sequence.pages[i // PAGE], i % PAGE] for i in range(length)]

    def next_token(self, sequence, length):
        uniform = sequence.uniforms[length - len(sequence.owner.prompt.tokens)]
        return hash((*self.read(sequence, length), uniform)) % 7

    def drawn(self, tokens):
        return Drawn(*[torch.tensor(tokens)] * 3)


def engine(rows=99, pages=999, steps=1):
    """Return a sampler over the stand-in, and the stand-in."""
    limits = SamplingLimits(rows, pages, 999, None)
    runner = StandIn(limits, steps)
    backend = SimpleNamespace(
        expand=ExpandedPrompts.of_text,
        sampling=lambda _: nullcontext(),
        renderer=SimpleNamespace(end_ids=[END]),
        head=runner,
    )
    memory = SimpleNamespace(sampling_limits=lambda: limits, advice="")
    sampler = LocalSampler(backend, DECODING, memory)
    sampler._decoder = PagedDecoder(runner)
    return sampler, runner


def request(tokens, count=1, seed=0, **fields):
    return Request(Rendered(tokens=tuple(tokens)), count, seed, **fields)


def check_pool(scheduler):
    held = Counter(page for sequence in scheduler.running for page in sequence.pages)
    pool = scheduler.pool
    assert held == pool.holders
    assert sorted([*held, *pool._free, *pool._cached]) == [*range(1, pool.highest + 1)]
    assert pool.highest <= pool.capacity
    assert not any(sequence.pages for sequence in scheduler.waiting)


ARRIVALS = st.builds(
    request,
    st.lists(st.integers(1, 2), min_size=1, max_size=11),
    st.integers(1, 3),
    st.integers(0, 2),
    due=st.integers(0, 2),
    is_turn=st.booleans(),
)
EVENTS = st.one_of(
    st.tuples(st.just("arrive"), ARRIVALS),
    st.tuples(st.just("step"), st.booleans()),
    st.tuples(st.sampled_from(["cancel", "evict", "go on", "update"]), st.integers(0, 99)),
)


@settings(max_examples=300)
@given(
    rows=st.integers(1, 9),
    pages=st.integers(8, 20),
    steps=st.integers(1, 4),
    events=st.lists(EVENTS, min_size=20, max_size=60),
)
def test_no_page_leaks_and_each_request_gets_the_tokens_that_it_would_alone(
    rows, pages, steps, events
):
    sampler, _ = engine(rows, pages, steps)
    scheduler, asked = sampler._decoder.scheduler, {}
    for kind, value in events:
        answered = [reply for reply in asked if reply.done() and not reply.cancelled()]
        if kind == "arrive":
            asked[sampler.submit(value)] = value
        elif kind == "step":
            sampler.step(ahead=value)
        elif kind == "update":
            sampler.update_weights((), value)
        elif kind == "cancel" and asked:
            [*asked][value % len(asked)].cancel()
        elif kind == "evict" and scheduler.running:
            scheduler.evict(scheduler.running[value % len(scheduler.running)])
        elif kind == "go on" and answered:
            reply = answered[value % len(answered)]
            turn = request((*asked[reply].prompt.tokens, *reply.result()[0].actions, 1)[:15])
            asked[sampler.submit(turn)] = turn
        check_pool(scheduler)
    while sampler.step(ahead=True):
        check_pool(scheduler)
    assert (scheduler.pool.holders, scheduler.running, scheduler.waiting) == ({}, [], [])
    for reply, each in asked.items():
        if not reply.cancelled():
            assert [reply.result()] == engine()[0].answer([replace(each, due=0)])


def test_a_group_computes_its_prompt_once_and_prompts_share_their_whole_pages():
    sampler, model = engine()
    sampler.answer([request([1] * 10, count=8), request([1] * 9 + [2, 2], count=8)])
    assert model.computed == 10 + (11 - 2 * PAGE)


@pytest.mark.parametrize("has_new_weights", [False, True])
def test_a_turn_finds_the_earlier_turns_pages_unless_the_weights_have_changed(has_new_weights):
    sampler, model = engine()
    reply = sampler.submit(request([1] * 10, is_turn=True))
    while sampler.step():
        pass
    earlier = (1,) * 10 + reply.result()[0].actions
    if has_new_weights:
        sampler.update_weights((), 1)
    model.computed = 0
    sampler.answer([request([*earlier, 2, 2])])
    found = 0 if has_new_weights else (len(earlier) - 1) // PAGE * PAGE
    assert model.computed == len(earlier) + 2 - found


def test_in_a_full_pool_the_youngest_waits():
    sampler, _ = engine(pages=7)
    seeds = [s for s in range(99) if engine()[0].answer([request([1], seed=s)])[0][0].truncated]
    older, younger = (sampler.submit(request([1], seed=seed)) for seed in seeds[:2])
    scheduler = sampler._decoder.scheduler
    sampler.step()
    assert len(scheduler.running) == 2
    while not scheduler.waiting:
        sampler.step()
    assert scheduler.waiting[0].owner.reply is younger
    assert len(scheduler.waiting[0].tokens) > PAGE
    while not older.done():
        sampler.step()
    assert not younger.done()


def test_a_prompt_that_can_not_fit_is_refused_by_name_and_the_others_go_on():
    sampler, _ = engine(pages=5)
    long = sampler.submit(request([1] * 21, count=2, name="rows.jsonl, row 7"))
    assert sampler.answer([request([1])]) == engine()[0].answer([request([1])])
    with pytest.raises(UserError, match=r"rows.jsonl, row 7: it has 21 tokens .* holds 20"):
        long.result(timeout=0)
