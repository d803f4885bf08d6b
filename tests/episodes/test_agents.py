"""Agents that use the real `openai` client, and the rollouts that their requests become."""

import asyncio
import json
from statistics import fmean

import httpx
import openai
import pytest
import torch

from lever_grpo.episodes.agents import endpoint
from lever_grpo.errors import UserError
from tests.support.commands import command, read_lines
from tests.support.episodes import ROWS, Player, call
from tests.support.language import log_probs_alone

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def playing(model, script, *overrides):
    """Return a player whose agent calls `script` with a function that makes a request."""

    async def agent(base_url, api_key, model, **row):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

            async def ask(messages, **options):
                return await client.chat.completions.create(
                    model=model, messages=messages, **options
                )

            return await script(ask, row | {"client": client})

    return Player(model, *overrides, agent=agent)


def assert_trains_on_what_was_sampled(player, rollout):
    output = player.policy.compute_logprobs(player.task.train[:1], [[rollout]], 1.0)
    sampled = torch.tensor(rollout.at_chosen(rollout.log_probs))
    torch.testing.assert_close(output.log_probs[output.loss_mask], sampled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("streams", [False, True])
def test_a_conversation_with_parallel_calls_is_one_sequence_of_the_sampled_tokens(qwen, streams):
    async def script(ask, row):
        messages = [*row["prompt"]]
        if streams:
            options = {"stream_options": {"include_usage": True}, "tools": [ADD]}
            stream = row["client"].chat.completions.stream(model="", messages=messages, **options)
            async with stream as events:
                first = await events.get_final_completion()
        else:
            first = await ask(messages, tools=[ADD], temperature=2)
        [choice] = first.choices
        assert (choice.finish_reason, first.usage.completion_tokens) == ("tool_calls", len(tokens))
        messages.append(choice.message.model_dump(exclude_none=True))
        for each in choice.message.tool_calls:
            total = sum(json.loads(each.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": each.id, "content": str(total)})
        return float((await ask(messages, tools=[ADD])).choices[0].message.content)

    player, calls = playing(qwen, script), call(a=1, b=2) + "\n" + call(a=3, b=4)
    tokens = player.spelled(calls)
    [[rollout]] = player.play(calls, "10")
    assert rollout.at_chosen(rollout.actions) == [*tokens, *player.spelled("10")]
    assert [start for start, _ in rollout.contexts] == [0]
    assert [x["content"] for x in rollout.episode.messages] == ["", "3", "7", "10"]
    [[result]] = player.task.compute_rewards(player.task.train[:1], [[rollout]])
    assert result.terms == {"environment": 10}
    assert_trains_on_what_was_sampled(player, rollout)


def test_a_branch_keeps_its_sampled_tokens_and_a_summary_begins_anew(qwen):
    async def script(ask, row):
        start = [user("Begin."), (await ask([user("Begin.")])).choices[0].message]
        await ask([*start, user("Left.")])
        await ask([*start, user("Right.")])
        await ask([{"role": "developer", "content": "So far: one."}, user("End.")])

    player = playing(qwen, script)
    [[rollout]] = player.play("one", "two", "three", "four")
    first, branch, summary = (context for _, context in rollout.contexts)
    opening = first.tokens + player.spelled("one")
    assert branch.tokens[: len(opening)] == opening
    assert "Left." not in player.renderer.decode(branch.tokens)
    assert player.renderer.decode(summary.tokens).startswith("<|im_start|>system\nSo far: one.")
    assert rollout.episode.counts()["turns"] == 4
    assert_trains_on_what_was_sampled(player, rollout)
    last = type(rollout)(player.spelled("four"))
    alone = log_probs_alone(player.policy.model, [summary], [[last]]).tolist()
    assert rollout.log_probs[-len(alone) :] == pytest.approx(alone, abs=1e-4)


def test_an_agent_may_lower_max_tokens_and_add_stop_strings(chat_model):
    async def script(ask, row):
        short = await ask(row["prompt"], max_tokens=3)
        assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 3)
        [stopped] = (await ask(row["prompt"], stop=list("aeiou"))).choices
        assert stopped.finish_reason == "stop"
        return float(not set("aeiou") & set(stopped.message.content))

    [[rollout]] = playing(chat_model, script).play()
    assert rollout.episode.reward == 1
    assert len(rollout.actions) < 200


@pytest.mark.parametrize("limit", ["environment.max_turns=2", "sampling.max_new_tokens=8"])
def test_a_full_context_gets_openais_error_and_truncates_the_episode(qwen, limit):
    async def script(ask, row):
        try:
            while True:
                await ask(row["prompt"])
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    codes = []
    [[rollout]] = playing(qwen, script, limit).play("one", "two")
    assert codes == ["context_length_exceeded"]
    assert (rollout.truncated, rollout.episode.is_broken) == (True, False)


def test_bad_requests_are_refused_and_leave_the_rollout_whole(qwen, monkeypatch):
    async def script(ask, row):
        client, good = row["client"], {"messages": [user("Hello.")]}
        image = {"type": "image_url", "image_url": {"url": "none"}}
        bodies = [[], good | {"n": 2}, good | {"max_tokens": 0}, {"messages": [user([image])]}]
        async with httpx.AsyncClient(base_url=str(client.base_url)) as raw:

            async def status(key=client.api_key, path="chat/completions", **content):
                headers = {"Authorization": f"Bearer {key}"}
                return (await raw.post(path, headers=headers, **content)).status_code

            assert await status("unknown", json=good) == 401
            assert await status(json={"messages": [user("a" * 2000)]}) == 413
            assert await status(path="responses", json=good) == 404
            assert await status(content=b"{") == 400
            assert [await status(json=body) for body in bodies] == [400] * 4
        await ask(good["messages"])
        used.append((f"{client.base_url}models", client.api_key))

    used = []
    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 1000)
    player = playing(qwen, script)
    assert player.episode("ok").counts()["turns"] == 1
    [(url, key)] = used
    assert httpx.get(url, headers={"Authorization": f"Bearer {key}"}).status_code == 401


async def raises(ask, row):
    await ask(row["prompt"])
    raise KeyError("planted")


async def hangs(ask, row):
    await ask(row["prompt"])
    await asyncio.sleep(60)


async def never_asks(ask, row):
    return 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (raises, r"raised KeyError(.|\n)*raise KeyError\(\"planted\"\)"),
        (hangs, "made no request for environment.timeout=2 seconds"),
        (never_asks, "returned before the policy had answered"),
    ],
)
def test_a_failing_agent_follows_on_error(qwen, script, message):
    timeout = f"environment.timeout={2 if script is hangs else 60}"
    with pytest.raises(UserError, match=f"The agent fit:agent {message}"):
        playing(qwen, script, timeout).play("ok")
    player = playing(qwen, script, timeout, "reward.on_error=skip")
    [[result]] = player.task.compute_rewards(player.task.train[:1], player.play("ok"))
    assert result.reward is None


def test_agents_that_wait_for_each_other_all_finish(qwen):
    async def script(ask, row):
        async with one_at_a_time:
            await asyncio.gather(ask(row["prompt"]), ask([user("A sub-agent.")]))
        return 1

    one_at_a_time = asyncio.Lock()
    [group] = playing(qwen, script).play("one", "two", count=3)
    assert [rollout.episode.counts()["turns"] for rollout in group] == [2, 2, 2]


TWO_CALLS = """
from openai import AsyncOpenAI

async def agent(base_url, api_key, model, question, **row):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        texts = []
        for request in (question, "Again."):
            messages = [{"role": "user", "content": request}]
            options = {"model": model, "max_tokens": 4}
            reply = await client.chat.completions.create(messages=messages, **options)
            texts.append(reply.choices[0].message.content)
    return sum(letter in "aeiou" for letter in "".join(texts))
"""


@pytest.mark.slow
def test_an_agent_in_a_worker_learns_resumes_and_is_evaluated(train, chat_model, tmp_path, pair):
    (tmp_path / "agent.py").write_text(TWO_CALLS)
    (tmp_path / "rows.json").write_text(json.dumps([{"question": f"{x['answer']}?"} for x in ROWS]))
    files = f"environment.agent={tmp_path}/agent.py:agent", f"data.train={tmp_path}/rows.json"
    settings = ("grpo.lr=0.03", "grpo.prompts_per_step=2", "kl=none", "lora.targets=all-linear")
    line = ("experiment=custom", f"model.name={chat_model}", *files, *settings)
    run = train(*line, "grpo.max_steps=8")
    command("train", f"resume={run.path}", "grpo.max_steps=16")
    rewards = run.curve("reward/mean")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 1
    assert max(run.curve("logprob_gap")) < 1e-3
    assert not run.findings("stop")
    assert (
        "[user] Again." in read_lines(run.path / "completions.jsonl")[0]["samples"][0]["completion"]
    )
    command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}/scores")
    scores = json.loads((tmp_path / "scores" / "summary.json").read_text())
    assert scores["eval"]["grpo"]["reward"] == run.summary["eval"]["grpo"]["reward"]
    on_two = ("trainer=ddp", "trainer.accelerator=cpu", "logger=none", "grpo.max_steps=2")
    status, output = pair.run("train", *line, *on_two, f"hydra.run.dir={tmp_path}/two")
    assert status == 0, output
    assert type(run)(tmp_path / "two").curve("reward/mean") == rewards[:2]
