"""The runner whose episodes are played by the user's agent, through the endpoint."""

import weakref
from concurrent.futures import Future
from typing import Any

from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.episodes import jobs
from lever_grpo.episodes.agents.chat_api import MODEL, ApiError, ChatRequest
from lever_grpo.episodes.agents.conversation import Conversation
from lever_grpo.episodes.agents.endpoint import Endpoint, Session
from lever_grpo.episodes.environment import row_arguments, seed_arguments
from lever_grpo.episodes.loop import result_of
from lever_grpo.episodes.multi_turn import EpisodeRunner, GroupRequest
from lever_grpo.episodes.rewards.scoring import validate_reward
from lever_grpo.workers.calls import Call, CallFailure, Home

_NO_REQUEST = "returned before the policy had answered a request at its base_url"


class AgentRunner(EpisodeRunner):
    """Runs the agent once for each rollout, and answers its requests in their order.

    Its turns come as they are asked for, and not in waves, since agents may wait for each other.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.endpoint = Endpoint()
        weakref.finalize(self, self.endpoint.close)

    def close(self) -> None:
        super().close()
        self.endpoint.close()

    async def _episode(self, request: GroupRequest, seed: int, index: int, home: Home) -> Rollout:
        example, settings = request.prompt, self.toolbox.settings
        conversation = Conversation(self.rules, example)
        reward, is_broken = None, False

        async def answer(chat: ChatRequest) -> None:
            try:
                context = conversation.prompt_for(chat)
            except ApiError as error:
                chat.reply.set_exception(error)
            else:
                turn = index, len(conversation.turns)
                reply = await self._sample(request, turn, context, chat.stop)
                chat.reply.set_result(conversation.add_reply(chat, reply))

        with self.endpoint.session() as session:
            agent = self._start_agent(session, example.row, seed, index)
            try:
                while event := await result_of(session.next_event(settings.timeout)):
                    if event is agent:
                        break
                    await answer(event)
                if event is None:
                    problem = (
                        f"made no request for environment.timeout={settings.timeout:g} seconds"
                    )
                    raise CallFailure(problem, problem)
                reward = agent.result()
                if not conversation.turns:
                    raise CallFailure(_NO_REQUEST, _NO_REQUEST)
            except CallFailure as failure:
                # An agent need not survive the error for a limit that the policy has run into.
                is_broken = not (conversation.is_full and conversation.turns)
                if is_broken:
                    self._note_failure(f"The agent {settings.agent}", example, failure)
            finally:
                agent.cancel()
        if not conversation.turns:  # its rollout still needs an action
            await answer(ChatRequest([*example.row.messages], (), False, 1, ()))
        return conversation.rollout(reward, is_broken)

    def _start_agent(self, session: Session, row: ChatRow, seed: int, index: int) -> Future[Any]:
        """Call the agent. Its future is the session's last event."""
        assert self.toolbox.agent
        code, pool = self.toolbox.agent
        arguments = {row.prompt_column: row.input} if row.prompt_column else {}
        arguments |= row_arguments(row)
        arguments |= {"base_url": self.endpoint.url, "api_key": session.key, "model": MODEL}
        call = Call(
            jobs.call_with_row,
            code,
            (arguments, seed_arguments(seed, index)),
            convert=validate_reward,
            seed=("reset", seed),  # so that a group's agents draw the same problem
            is_repeatable=False,
        )
        agent = pool.submit(call)
        agent.add_done_callback(session.put)
        return agent
