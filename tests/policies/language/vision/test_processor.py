"""Our prompts agree with the model's own processor, also once it is exported."""

import peft
import pytest
import transformers

from lever_grpo.recipes.model_source import ModelSource
from tests.support.commands import composed
from tests.support.language import perturbed
from tests.support.vision import prompt_of


@pytest.mark.downloads
def test_an_sft_target_continues_the_real_template(media):
    renderer = ModelSource(composed("experiment=custom", "model=smolvlm2_256m"), None).renderer
    turns = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in [("user", "Hi"), ("assistant", "Red")]
    ]
    whole = renderer.tokenizer(renderer.processor.hf_processor.apply_chat_template(turns)).input_ids
    assert (
        list(renderer.encode_prompt(turns[:1]) + renderer.encode_completion(turns[:1], "Red"))
        == whole[:-1]
    )


@pytest.mark.parametrize("family", ["qwen", "qwen2", "qwen3", "smol"])
def test_plain_peft_and_the_exported_processor_give_the_policys_log_probs(
    make, media, family, tmp_path
):
    actor = perturbed(make(family, f"media.size={56 if 'qwen' in family else 16}"))
    [rollout] = actor.greedy([prompt_of(actor, image=media["wide"])])
    actor.policy.export(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    parts = [{"type": "image", "image": media["wide"]}, {"type": "text", "text": "get it"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(
        text=text, images=[media["wide"]], add_special_tokens=False, return_tensors="pt"
    )
    logits = peft.AutoPeftModel.from_pretrained(tmp_path)(**inputs).logits[0, -1]
    assert logits.log_softmax(-1)[rollout.actions[0]].item() == pytest.approx(
        rollout.log_probs[0], abs=1e-4
    )
