import itertools
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from lever_grpo.config.selector import Selector
from lever_grpo.core.rollouts import Rollout
from lever_grpo.episodes.runner import Runner
from lever_grpo.selector.bank import bank_from_embeddings
from lever_grpo.selector.policy import SelectorPolicy
from lever_grpo.selector.pools import Pools
from lever_grpo.selector.queries import queries_from_embeddings
from lever_grpo.selector.sampler import SelectorSampler
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference, logprobs_with_kl
from tests.support.commands import composed

SETTINGS = Selector(
    encoder="none",
    shots=2,
    pool_size=8,
    pool="mixed",
    width=16,
    layers=1,
    use_answers=True,
    freeze_backbone=False,
)


@pytest.fixture
def bank():
    torch.manual_seed(0)
    bare = bank_from_embeddings(torch.randn(40, 12) + 1)
    return replace(bare, answer_codes=torch.eye(12)[:3], answer_ids=torch.arange(40) % 3)


@pytest.fixture
def queries(bank):
    """With pools of 3 to 8."""
    whole = queries_from_embeddings(torch.randn(6, 12) + 1, Pools(bank, "mixed", 8, seed=0))
    return [replace(query, pool=query.pool[: 3 + i]) for i, query in enumerate(whole)]


def perturbed(policy):
    for weight in policy.network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return policy


def every_selection(query):
    return [Rollout(picks) for picks in itertools.permutations(query.pool.tolist(), 2)]


@pytest.mark.parametrize("kind", ["nearest", "random", "mixed"])
def test_a_pool_has_neither_its_query_nor_a_duplicate_and_ignores_its_batch(kind):
    torch.manual_seed(0)
    embeddings = torch.randn(10, 4).repeat(2, 1)
    for size, expected in [(6, 6), (64, 18)]:
        pools = Pools(bank_from_embeddings(embeddings), kind, size, seed=0)
        candidates = [query.pool.tolist() for query in queries_from_embeddings(embeddings, pools)]
        assert [len(set(pool)) for pool in candidates] == [expected] * 20
        assert not any(i % 10 == j % 10 for i, pool in enumerate(candidates) for j in pool)
        assert set(queries_from_embeddings(embeddings[7:8], pools)[0].pool.tolist()) == set(
            candidates[7]
        )


def test_untrained_it_is_similarity_search_over_the_whole_bank(bank):
    queries = queries_from_embeddings(torch.randn(20, 12), Pools(bank, "mixed", 12, seed=0))
    for shots in (1, 2, 8):
        runner = Runner(SelectorSampler(SelectorPolicy(bank, SETTINGS), 1.0, shots))
        picked = [list(rollout.actions) for [rollout] in runner.rollouts(queries, 1, None)]
        assert picked == [
            (bank.vectors @ q.features[0]).topk(shots).indices.tolist() for q in queries
        ]


def test_untrained_a_logit_is_the_cosine_over_a_tenth(bank, queries):
    query = queries[0]
    logits = bank.vectors[query.pool] @ query.features[0] / 0.1
    output = SelectorPolicy(bank, SETTINGS).compute_logprobs(
        [query], [[Rollout(tuple(query.pool[:2].tolist()))]], 1.0
    )
    expected = [logits.log_softmax(0)[0].item(), logits[1:].log_softmax(0)[0].item()]
    assert output.log_probs[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_samples_follow_the_scored_distribution(bank, queries, temperature):
    policy, options = (
        perturbed(SelectorPolicy(bank, SETTINGS)),
        every_selection(queries[1]),
    )
    probabilities = (
        policy.compute_logprobs(queries[1:2], [options], temperature).log_probs.sum(-1).exp()
    )
    counts = Counter(
        Runner(SelectorSampler(policy, temperature, 2)).rollouts(queries[1:3], 8000, seeds=[0, 1])[
            0
        ]
    )
    assert probabilities.sum().item() == pytest.approx(1)
    assert set(counts) <= set(options)
    assert [counts[option] / 8000 for option in options] == pytest.approx(
        probabilities.tolist(), abs=0.02
    )


def test_an_example_is_sampled_and_scored_the_same_in_any_batch(bank, queries):
    policy = perturbed(SelectorPolicy(bank, SETTINGS))
    runner = Runner(SelectorSampler(policy, 1.0, 2))
    rollouts = runner.rollouts(queries, 4, seeds=range(6))
    assert rollouts == [runner.rollouts([q], 4, [seed])[0] for seed, q in enumerate(queries)]

    rollouts[0], rollouts[5] = rollouts[0][:1], [Rollout(tuple(queries[5].pool[:5].tolist()))]
    together = policy.compute_logprobs(queries, rollouts, 1.0)
    alone = [
        policy.compute_logprobs([q], [group], 1.0).log_probs.flatten()
        for q, group in zip(queries, rollouts, strict=True)
    ]
    torch.testing.assert_close(together.log_probs[together.loss_mask], torch.cat(alone))
    (together.log_probs + together.entropy)[together.loss_mask].sum().backward()
    assert all(w.grad.isfinite().all() and w.grad.any() for w in policy.network.parameters())


def test_kl_is_exact_and_the_reference_stays_put(bank, queries):
    policy, options = perturbed(SelectorPolicy(bank, SETTINGS)), every_selection(queries[2])
    strategy = TrainStrategy(policy, composed())
    before = logprobs_with_kl(strategy, None, queries[2:3], [options], 1.0)
    assert before.kl is None
    reference = Reference(strategy)
    compute_logprobs = partial(logprobs_with_kl, strategy, reference, queries[2:3], [options], 1.0)
    assert not compute_logprobs().kl.any()

    perturbed(policy)
    after = compute_logprobs()
    new, old = after.log_probs.sum(-1), before.log_probs.sum(-1)
    assert (new.exp() @ (new - old)).item() > 0.01
    torch.testing.assert_close(new.exp() @ after.kl.sum(-1), new.exp() @ (new - old))


def test_a_pick_changes_what_the_next_one_prefers(bank, queries):
    a, b, c, d = queries[1].pool.tolist()
    options = [Rollout(picks) for picks in [(a, c), (a, d), (b, c), (b, d)]]
    policy = perturbed(SelectorPolicy(bank, SETTINGS))
    second = policy.compute_logprobs(queries[1:2], [options], 1.0).log_probs[:, 1]
    assert abs((second[0] - second[1]) - (second[2] - second[3])) > 0.01


def test_the_backbone_freezes_for_grpo_alone(bank):
    policy = SelectorPolicy(bank, SETTINGS.model_copy(update={"freeze_backbone": True}))
    frozen = {}
    for stage in ("grpo", "pretrain"):
        policy.begin_stage(stage)
        frozen[stage] = [k for k, w in policy.network.named_parameters() if not w.requires_grad]
    assert frozen == {
        "grpo": ["project.weight", "to_text.weight", "to_answer.weight"],
        "pretrain": [],
    }


def test_pools_are_built_a_chunk_at_a_time_when_they_are_used():
    embeddings = torch.randn(30, 12)
    pools = Pools(bank_from_embeddings(embeddings), "mixed", 8, seed=0)
    expected = [query.pool.tolist() for query in queries_from_embeddings(embeddings, pools)]
    pools.chunk = 4
    with mock.patch.object(pools, "build", wraps=pools.build) as build:
        queries = queries_from_embeddings(embeddings, pools)
        assert [queries[i].pool.tolist() for i in (29, 28)] == [expected[29], expected[28]]
        assert [len(call.args[1]) for call in build.call_args_list] == [2]
    assert [query.pool.tolist() for query in queries] == expected
