"""A supplied template, the end tokens of an export, and merging an adapter."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, GenerationConfig

import lever_grpo
from lever_grpo.errors import UserError
from lever_grpo.models import merging
from lever_grpo.recipes.model_source import ModelSource
from tests.support import models, vision
from tests.support.commands import composed, refusal
from tests.support.language import Actor, fix_logits, prompts_of
from tests.support.models import CHAT_TEMPLATE, END_OF_TEXT, END_OF_TURN

TURN = [{"role": "user", "content": "fix it"}]
OTHER_TEMPLATE = CHAT_TEMPLATE.replace("{{ bos_token }}", "Other.")


def prompt_text(model, *overrides):
    config = composed("experiment=custom", f"model.name={model}", *overrides)
    renderer = ModelSource(config, None).renderer
    return renderer.decode(renderer.encode_prompt(TURN))


@pytest.fixture
def template_file(tmp_path):
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    return tmp_path / "other.jinja"


def test_a_model_without_a_template_is_no_bad_row(chat_task, llama, tmp_path):
    settings = (f"model.name={llama}", "data.skip_bad_rows=true", f"hydra.run.dir={tmp_path}")
    message = refusal("train", *chat_task, *settings)
    assert "has no chat template" in message
    assert "Set chat.template" in message


def test_a_template_comes_from_a_file_or_a_model(llama, chat_model, qwen_vl, template_file):
    assert prompt_text(chat_model, f"chat.template={template_file}").startswith("Other.<|header|>")
    borrowed = prompt_text(llama, f"chat.template={chat_model}")
    assert borrowed == "<s><|header|>user\nfix it<|eot|><|header|>assistant\n"
    with pytest.raises(UserError, match=r"chat\.template: .* has no chat template"):
        prompt_text(chat_model, f"chat.template={llama}")
    # Text and vision templates take a message's content in different forms.
    assert "user:fix it<|im_end|>" in prompt_text(llama, f"chat.template={qwen_vl}")
    assert "user\nfix it<|eot|>" in prompt_text(qwen_vl, f"chat.template={template_file}")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "chat.template: There is no file"),
        ("", "the file is empty"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("Hello", "it leaves out the messages' text"),
    ],
)
def test_a_template_that_cannot_work_is_refused(chat_model, tmp_path, content, expected):
    if content is not None:
        (tmp_path / "bad.jinja").write_text(content)
    with pytest.raises(UserError, match=expected):
        prompt_text(chat_model, f"chat.template={tmp_path}/bad.jinja")


def test_a_vision_model_takes_a_template_and_exports_it(qwen_vl, tmp_path):
    template = "Other." + (qwen_vl / "chat_template.jinja").read_text()
    (tmp_path / "other.jinja").write_text(template)
    policy = Actor(qwen_vl, f"chat.template={tmp_path}/other.jinja").policy
    prompt = vision.prompt_of(policy, image=vision.write_image(tmp_path / "a.png"))
    assert prompt.text.startswith("Other.<|im_start|>user:<|vision_start|><|image_pad|>")
    policy.export(tmp_path / "export")
    assert AutoProcessor.from_pretrained(tmp_path / "export").chat_template == template


def test_an_export_outlives_its_template_file(train, chat_task, template_file):
    settings = (*chat_task, "sft.max_steps=1", "grpo.max_steps=0")
    run = train(*settings, f"chat.template={template_file}")
    template_file.unlink()
    trained = lever_grpo.load(run.path)
    assert trained.tokenizer.chat_template == OTHER_TEMPLATE
    assert AutoTokenizer.from_pretrained(run.path / "export").chat_template == OTHER_TEMPLATE
    assert len(trained.generate([TURN])) == 1
    assert "template_mismatch" not in train(*settings, f"init_from={run.path}").findings()
    template_file.write_text(CHAT_TEMPLATE)
    changed = train(*settings, f"init_from={run.path}", f"chat.template={template_file}")
    assert "than the one in chat.template" in changed.findings()["template_mismatch"]


@pytest.mark.parametrize("rank", [0, 2])
def test_an_export_stops_at_the_end_of_a_turn(tmp_path, capsys, rank):
    base = models.save_chat(tmp_path / "base", eos_token_id=END_OF_TEXT)
    # Published configs have such contradictions, which `save_pretrained` refuses once edited.
    published = {"eos_token_id": END_OF_TEXT, "temperature": 0.6}
    (base / "generation_config.json").write_text(json.dumps(published))
    actor, export = Actor(base, f"lora.r={rank}"), tmp_path / "export"
    actor.policy.export(export)
    assert ("base's generation config" in "".join(capsys.readouterr())) == bool(rank)
    ids = torch.tensor([prompts_of(actor)[0].tokens])
    actor.model = AutoModelForCausalLM.from_pretrained(export)
    # transformers takes an adapter's generation config from its base.
    options = {"generation_config": GenerationConfig.from_pretrained(export)} if rank else {}
    written = fix_logits(actor, {END_OF_TURN: 0}).model.generate(ids, max_new_tokens=4, **options)
    assert written[0, ids.shape[1] :].tolist() == [END_OF_TURN]


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    return models.save_chat(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def save_adapter(base, folder, settings):
    """Save an adapter that changes the model, and return the adapted model."""
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    generator = torch.Generator().manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "use_dora": True}, True),
    ],
)
def test_a_merged_adapter_is_the_same_model_also_when_exported(
    tied_model, tmp_path, settings, stays_tied
):
    adapted = save_adapter(tied_model, tmp_path / "adapter", peft.LoraConfig(r=2, **settings))
    actor = Actor(tied_model, "lora.r=0", start=tmp_path / "adapter")
    actor.policy.export(tmp_path / "merged")
    ids = torch.tensor([prompts_of(actor)[0].tokens])
    for model in (actor.model, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(model(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_merge_that_would_give_another_model_is_refused(tied_model, tmp_path, monkeypatch):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted = save_adapter(tied_model, tmp_path / "prompt", prompt)
    with pytest.raises(ValueError, match="learned prompt"):
        merging.merge_adapter(adapted)
    save_adapter(tied_model, tmp_path / "head", peft.LoraConfig(r=2, target_modules=["lm_head"]))
    monkeypatch.setattr(merging, "_untie_head", lambda model: False)
    with pytest.raises(UserError, match=r"can't merge the adapter .* log-probs differ"):
        Actor(tied_model, "lora.r=0", start=tmp_path / "head")


def test_an_export_names_the_base_that_its_adapter_was_loaded_on(chat_model, tmp_path):
    save_adapter(chat_model, tmp_path / "adapter", peft.LoraConfig(target_modules=["q_proj"]))
    other = shutil.copytree(chat_model, tmp_path / "other")
    Actor(other, start=tmp_path / "adapter").policy.export(tmp_path / "export")
    exported = peft.PeftConfig.from_pretrained(tmp_path / "export")
    assert exported.base_model_name_or_path == str(other)
