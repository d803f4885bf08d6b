"""Tiny vision models of the real classes, with their real processors, and media for them."""

from fractions import Fraction

import av
import numpy as np
import torch
import transformers
from PIL import Image

from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.data.media import media_of
from lever_grpo.data.records import Record
from lever_grpo.policies.language.policy import Prompt
from tests.support.commands import data_settings
from tests.support.models import SMALL, byte_tokenizer

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_TEXT_CONFIG = SMALL | {
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "eos_token_id": 1,
    "bos_token_id": 0,
}
QWEN_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "<|im_start|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
)


def _chat_template(opening, closing, image, video):
    """Return a chat template with these strings around each turn and in place of each medium."""
    return (
        f"{{% for m in messages %}}{opening}{{{{ m.role }}}}:{{% for part in m.content %}}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        f"{{% else %}}{{{{ part.text }}}}{{% endif %}}{{% endfor %}}{closing}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}assistant:{{% endif %}}"
    )


def _tokenizer(special):
    """Return a byte tokenizer with these special tokens, of which the first also pads."""
    tokenizer = byte_tokenizer(special)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special[2:])})
    tokenizer.pad_token = special[0]
    return tokenizer


def _save(folder, config, processor):
    """Save a random model of this config with its processor, and return the folder."""
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _qwen_processor(processor_class, video_class, size, video_size=None, **patches):
    """Return a Qwen processor of these classes, over a byte tokenizer."""
    placeholders = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
    return processor_class(
        transformers.Qwen2VLImageProcessor(size=size, **patches),
        _tokenizer(QWEN_TOKENS),
        video_class(size=video_size or size, **patches),
        chat_template=_chat_template("<|im_start|>", "<|im_end|>", *placeholders),
    )


def _qwen_config(config_class, processor, tower, **text):
    """Return a tiny Qwen config with these settings for its vision tower and its text model."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": len(processor.tokenizer), "rope_parameters": rope} | text
    return config_class(
        text_config=_TEXT_CONFIG | text,
        vision_config={"depth": 2, "num_heads": 2, "initializer_range": 0.2} | tower,
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )


def save_qwen_vl(folder, side=168):
    """Save a tiny Qwen2.5-VL that scales images to at most `side` squared pixels."""
    size = {"shortest_edge": 28**2, "longest_edge": side**2}
    processor = _qwen_processor(
        transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, size
    )
    tower = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    tower |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return _save(folder, _qwen_config(transformers.Qwen2_5_VLConfig, processor, tower), processor)


def save_qwen2_vl(folder):
    """Save a tiny Qwen2-VL, and return its folder."""
    size = {"shortest_edge": 28**2, "longest_edge": 168**2}
    processor = _qwen_processor(
        transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor, size
    )
    tower = {"embed_dim": 16, "hidden_size": 32, "mlp_ratio": 1}
    return _save(folder, _qwen_config(transformers.Qwen2VLConfig, processor, tower), processor)


def _save_with_qwen3_processor(folder, config_class, tower, **text):
    """Save a tiny model that has Qwen3-VL's processor and kind of tower, and return its folder."""
    processor = _qwen_processor(
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor,
        size={"shortest_edge": 32**2, "longest_edge": 192**2},
        video_size={"shortest_edge": 2 * 32**2, "longest_edge": 8 * 192**2},
        patch_size=16,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    tower = sizes | {"num_position_embeddings": 16} | tower
    return _save(folder, _qwen_config(config_class, processor, tower, **text), processor)


def save_qwen3_vl(folder, experts=0):
    """Save a tiny Qwen3-VL with two deepstack levels, and with this many `experts` if not 0."""
    config_class, text = transformers.Qwen3VLConfig, {"head_dim": 8, "num_hidden_layers": 3}
    if experts:
        config_class = transformers.Qwen3VLMoeConfig
        text |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tower = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    return _save_with_qwen3_processor(folder, config_class, tower, **text)


def save_qwen3_5(folder):
    """Save a tiny multimodal Qwen3.5, with one recurrent layer, and return its folder."""
    text = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return _save_with_qwen3_processor(folder, transformers.Qwen3_5Config, {}, **text)


def save_smol_vlm(folder):
    """Save a tiny SmolVLM with tiles of 32 pixels, and return its folder."""
    special = (
        "<|im_start|>",
        "<end_of_utterance>",
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
    )
    tokenizer = _tokenizer(special)
    sizes = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 64}}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        tokenizer,
        transformers.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=_chat_template("<|im_start|>", "<end_of_utterance>", "<image>", ""),
    )
    config = transformers.SmolVLMConfig(
        text_config=_TEXT_CONFIG
        | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=SMALL | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        image_token_id=2,
        pad_token_id=0,
    )
    return _save(folder, config, processor)


def save_llava(folder):
    """Save a tiny LLaVA, a family that the fast path does not support, and return its folder."""
    tokenizer = _tokenizer(("<s>", "</s>", "<image>"))
    processor = transformers.LlavaProcessor(
        _clip_processor(),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_chat_template("<s>", "</s>", "<image>", ""),
    )
    config = transformers.LlavaConfig(
        text_config=_TEXT_CONFIG | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=SMALL
        | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        image_token_index=2,
    )
    return _save(folder, config, processor)


def save_clip(folder):
    """Save a tiny CLIP with its tokenizer and image processor, and return its folder."""
    tokenizer = _tokenizer(("<s>", "</s>"))
    text = SMALL | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(
        text_config=text, vision_config=SMALL | {"image_size": 32, "patch_size": 16}
    )
    for part in (transformers.CLIPModel(config), tokenizer, _clip_processor()):
        part.save_pretrained(folder)
    return folder


def _clip_processor():
    return transformers.CLIPImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    )


def noise(seed, size=(56, 56)):
    """Return an image of 4 x 4 randomly coloured blocks."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def write_image(path, seed=0, size=(56, 56)):
    """Write a `noise` image, and return its path as a string."""
    noise(seed, size).save(path)
    return str(path)


def write_video(path, frames, seconds=None, rotation=0, keyframes=10):
    """Encode images as an H.264 video, and return its path as a string.

    `seconds` says when each frame is shown, and the default is 10 frames a second. `keyframes` is
    the number of frames from one keyframe to the next.
    """
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", 10, options={"g": str(keyframes), "sc_threshold": "0", "crf": "10"}
        )
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.time_base = Fraction(1, 10)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(10 * seconds[number]) if seconds else number
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def prompt_of(policy, text="get it", **columns):
    """Render one user message for a policy, with the media that `columns` name."""
    row = chat_row(
        [{"role": "user", "content": text}], media=media_of(Record("", columns), data_settings())
    )
    return Prompt(id=0, **vars(policy.renderer.render(row.prompt, row.media)))


def mixed(actor, media):
    """Return prompts with no medium, with images and with clips."""
    return [
        prompt_of(actor, image=media["a"]),
        prompt_of(actor, "buy biga"),
        prompt_of(actor, "get <image> or <image>?", images=[media["wide"], media["a"]]),
        prompt_of(actor, video=media["clip"]),
        prompt_of(actor, image=media["b"]),
        prompt_of(actor, "<video> or <video>?", videos=[media["uneven"], media["other"]]),
    ]
