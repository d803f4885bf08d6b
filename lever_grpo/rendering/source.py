"""Loading a model's renderer, and deciding whether to load it as a vision-language model.

Neither needs the weights, so both are quick.
"""

from datetime import date
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from lever_grpo.config.language import Chat
from lever_grpo.config.media import Images
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.vision.processor import MediaProcessor
from lever_grpo.rendering.chat_template import load_template, without_defaults
from lever_grpo.rendering.renderer import Renderer


def is_vlm(model_config: Any, needs_media: bool) -> bool:
    """Return whether to load a checkpoint as a vision-language model.

    One that can also load as a text model does so, unless media are `needs_media`.
    """
    model_type = model_config.model_type
    has_vision = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    loads_as_text = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return has_vision and (needs_media or not loads_as_text)


def has_processor(folder: str | Path) -> bool:
    """Return whether the folder holds a saved `transformers` processor."""
    return any(Path(folder).glob("*processor_config.json"))


def load_renderer(
    base: str,
    tokenizer_path: str,
    model_config: Any,
    chat: Chat,
    media: Images | None,
    trust: bool,
    today: date | None = None,
) -> Renderer:
    """Load the renderer for the model `base`, from a folder or Hub name with its tokenizer.

    `media` is None for a model that reads text alone. `trust` is `trust_remote_code`, and `today`
    is the date that the chat template sees.
    """
    end_ids = pretrained.eos_token_ids(base, model_config)
    auto_class = "AutoProcessor" if media else "AutoTokenizer"
    loaded = pretrained.load(auto_class, tokenizer_path, trust_remote_code=trust)
    tokenizer = loaded.tokenizer if media else loaded
    if chat.template:  # set on what an export saves, so that it carries the template
        template = _supplied_template(chat.template, bool(media), trust)
        loaded.chat_template = tokenizer.chat_template = template
    loaded.chat_template = without_defaults(loaded.chat_template)
    processor = MediaProcessor(loaded, model_config.model_type, media) if media else None
    return Renderer(tokenizer, chat, end_ids, processor, today)


def _supplied_template(source: str, reads_media: bool, trust: bool) -> str:
    """Return the template that `chat.template` names, or raise a `UserError` with that key."""
    try:
        template = load_template(source, reads_media, trust)
    except UserError as error:
        raise UserError(f"chat.template: {error}") from None
    if not template:
        raise UserError(f"chat.template: {source} has no chat template.")
    return template
