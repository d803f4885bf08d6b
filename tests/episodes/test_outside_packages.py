"""The manual's files for openai-agents, MCP and reasoning-gym, run as they stand there."""

import re

import pytest

from tests.support.claim_checks import ROOT
from tests.support.episodes import ROWS, Player, call

pytestmark = pytest.mark.slow

SERVER = '''
from mcp.server import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers on a server."""
    return a + b

server.run()
'''


@pytest.fixture
def from_manual(tmp_path, monkeypatch):
    def write(name):
        page = (ROOT / "docs" / "agents.md").read_text()
        [code] = re.findall(rf"```python\n# {name}\n(.*?)```", page, re.S)
        assert len([line for line in code.splitlines() if line]) <= 15
        (tmp_path / name).write_text(code)

    monkeypatch.chdir(tmp_path)
    return write


def rewards(player, *replies):
    groups = player.play(*replies, count=2)
    [results] = player.task.compute_rewards(player.task.train[:1], groups)
    return groups[0][0], [result.reward for result in results]


def test_an_openai_agents_agent(qwen, from_manual):
    from_manual("agent.py")
    rows = [row | {"answer": 5} for row in ROWS]
    player = Player(qwen, "environment.agent=agent.py:solve", rows=rows)
    rollout, paid = rewards(player, call(a=2, b=3), lambda row: str(5 + row))
    assert paid == [1, 0]
    assert [message["content"] for message in rollout.episode.messages] == ["", "5", "5"]
    assert len(rollout.contexts) == 1


def test_a_local_mcp_servers_tools(qwen, from_manual, tmp_path):
    from_manual("mcp_tools.py")
    (tmp_path / "server.py").write_text(SERVER)
    player = Player(qwen, "environment.tools=[mcp_tools.py:TOOLS]")
    assert "Add two numbers on a server." in player.renderer.decode(player.task.train[0].tokens)
    assert player.episode(call(a=2, b=3), "5").messages[1]["content"] == "5"


def test_a_reasoning_gym_task(qwen, from_manual):
    import reasoning_gym

    from_manual("reasoning.py")
    player = Player(qwen, "environment.factory=reasoning.py:Gym", rows=None)
    problem = reasoning_gym.create_dataset("leg_counting", size=1, seed=0)[0]
    rollout, paid = rewards(player, lambda row: "none" if row else problem["answer"])
    assert rollout.episode.first_observation == problem["question"]
    assert paid == [1, 0]
