"""The inputs on which a faster way to run a model is checked against a plainer one."""

from itertools import cycle, islice

from PIL import Image

from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.data.pictures import picture_of
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Rendered, Tokens

_TEXT = "The sun rises in the east, and it sets in the west. "


def probe_text(renderer: Renderer, length: int) -> Tokens:
    """Return this many tokens of ordinary text.

    Nonsense would not do: rounding moves its log-probs by more than a check can allow.
    """
    tokens = renderer.tokenizer(_TEXT, add_special_tokens=False).input_ids
    return tuple(islice(cycle(tokens), length))


def probe_prompts(renderer: Renderer) -> list[Rendered]:
    """Make two short prompts that begin alike. For a vision model, the first has an image."""
    a, b, c, *rest = probe_text(renderer, 9)
    prompts = [Rendered(tokens=(a, b, *rest)), Rendered(tokens=(a, b, c))]
    if renderer.processor:
        image = picture_of(Image.linear_gradient("L").resize((112, 56)))
        row = chat_row("What is this?", media=(image,))
        prompts[0] = renderer.render(row.prompt, row.media)
    return prompts
