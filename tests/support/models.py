"""Tiny random-weight models of the real classes, saved as folders."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.planted import WORDS

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def save_encoder(folder):
    """Save a tiny BERT whose vocabulary is the planted tasks' words, and return its folder."""
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), **SMALL)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def byte_tokenizer(special=("<s>", "</s>")):
    """Return a small byte-level BPE tokenizer. The first two special tokens are BOS and EOS."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS) + "\nLabel: x"], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{special[0]} $A", special_tokens=[(special[0], 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[1]
    )


def save_causal(folder, family="Llama", tokenizer=None, **settings):
    """Save a tiny causal model of a `transformers` family, and return its folder."""
    tokenizer = tokenizer or byte_tokenizer()
    defaults = {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 2,
        "initializer_range": 0.2,  # wide enough that the context changes the answer
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = getattr(transformers, f"{family}Config")(**SMALL | defaults | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


BEGIN, END_OF_TEXT, END_OF_TURN = 0, 1, 2
CHAT_TOKENS = ("<|begin|>", "<|end|>", "<|eot|>", "<|header|>", "<think>", "</think>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|header|>{{ m.role }}\n{{ m.content }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|header|>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def chat_tokenizer():
    """Return the tokenizer of `save_chat`'s models."""
    tokenizer = byte_tokenizer(CHAT_TOKENS)
    tokenizer.add_special_tokens({"additional_special_tokens": list(CHAT_TOKENS[2:])})
    tokenizer.chat_template, tokenizer.pad_token = CHAT_TEMPLATE, "<|eot|>"
    tokenizer.padding_side = "left"
    return tokenizer


def save_chat(folder, family="Llama", **settings):
    """Save a tiny causal model with a chat template, and return its folder.

    It has Llama 3's pitfalls: the template and the tokenizer each add BOS, and one of the two end
    tokens is also the padding token.
    """
    defaults = {"eos_token_id": [END_OF_TEXT, END_OF_TURN], "head_dim": 8}
    return save_causal(folder, family, chat_tokenizer(), **defaults | settings)


WINDOW = 5  # of the sliding layers in `FAMILIES`
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {  # the settings that give a tiny model what is particular to its family
    "Llama": {},
    "Mistral": {"sliding_window": WINDOW},
    "Qwen2": {},
    "Qwen3": {},
    "Qwen3_5Text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "Qwen2Moe": _EXPERTS | {"shared_expert_intermediate_size": 16},
    "Qwen3Moe": _EXPERTS | {"mlp_only_layers": [0]},
    "Gemma3Text": _SLIDING | {"query_pre_attn_scalar": 16},
    "Gemma4Text": _SLIDING | {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "Phi3": {"sliding_window": WINDOW},
    "GptOss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "GPT2": {},
}
_TOWERS = {  # the vision settings of the checkpoints that hold a tower beside a text family
    "Gemma3": SMALL | {"image_size": 32, "patch_size": 8},
    "Qwen3_5": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32},
}
ALL_FAMILIES = [*FAMILIES, *_TOWERS]


def save_family(folder, family):
    """Save a tiny chat model of one of `ALL_FAMILIES`, and return its folder."""
    if family in FAMILIES:
        return save_chat(folder, family, **FAMILIES[family])
    text = transformers.AutoConfig.from_pretrained(save_family(folder, f"{family}Text"))
    config = getattr(transformers, f"{family}Config")(
        text_config=text.to_dict(), vision_config=_TOWERS[family], initializer_range=0.2
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder
