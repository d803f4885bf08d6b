"""An agent of two calls that knows nothing of training, for `environment.agent`."""

from typing import Any

from openai import AsyncOpenAI


async def answer_and_repeat(
    base_url: str, api_key: str, model: str, prompt: list[Any], answer: str, **_: Any
) -> float:
    """Ask a question, and then for its answer alone. Pay for that, and a little for the word."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [*prompt]
        for follow_up in ("Now give only the colour.", ""):
            reply = await client.chat.completions.create(
                model=model, messages=messages, max_tokens=10
            )
            messages += [reply.choices[0].message, {"role": "user", "content": follow_up}]
    words = (reply.choices[0].message.content or "").lower().replace(".", "").split()
    return (answer in words) / max(len(words), 1)
