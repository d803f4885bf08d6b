"""What the markers on the schema's fields declare, written out key by key."""

from typing import Annotated

import pytest

from lever_grpo.config import markers as mark
from lever_grpo.config.keys import is_within
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.parse import keys_with
from lever_grpo.config.section import Section
from lever_grpo.config.selector import SelectorConfig
from tests.support.commands import composed

MACHINE = "cache_dir overwrite trainer"
INCIDENTAL = f"""{MACHINE} resume logger doctor sweep loggers profiler completions data.on_omission
    checkpoint.{{every_seconds,shard_above_gb,every_steps,keep}}
    sampler.{{base_url,python,gpus,arguments,sleep,weights_dir,timeout,outage_timeout}}
    execution.{{memory_gb,cuda_graphs,compile,isolation}} environment.concurrency reward.workers"""
FILES = "data.{train,val,test,rollouts,embeddings,media_root}"
PREDICT = """step sampler cache_dir overwrite
    data.{input_column,prompt_columns,encoding,skip_bad_rows,on_omission,media_root}"""
EVALUATE = "eval trainer reward data.{test,max_test,target_column,task_column}"
SELECTOR = f"{PREDICT} media.cache_gb selector.{{shots,pool,pool_size}}"
LANGUAGE = f"""{PREDICT} chat environment media
    execution.{{attention,memory_gb,cuda_graphs,compile,isolation}}
    model.{{dtype,quantization}} segmenter.{{name,size}}
    sampling.{{min_new_tokens,max_new_tokens,presence_penalty,frequency_penalty,stop,batch_size}}"""
STORED = "data.rollouts=r.json data.embeddings=e.pt"


def expand(text):
    """Return the keys that `text` lists, where `a.{b,c}` stands for a.b and a.c."""
    words = [word.rstrip("}").rpartition("{") for word in text.split()]
    return {prefix + name for prefix, _, names in words for name in names.split(",")}


def outermost(keys):
    return {key for key in keys if not is_within(key, set(keys) - {key})}


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        (mark.PerMachine, MACHINE),
        (
            mark.SameSweep,
            f"{MACHINE} seed logger loggers sweep.{{margin,max_seeds,baseline,metric,split,tune}}",
        ),
        (mark.Incidental, INCIDENTAL),
        (
            mark.GrpoOnly,
            """grpo method loss advantage clip kl lr curriculum selector.freeze_backbone
            checkpoint.confidence sampler.{max_staleness,correction,max_weight}""",
        ),
        (
            mark.FunctionName,
            """data.kind loss.name advantage.name reward.{name,functions}
            environment.{tools,factory,agent}""",
        ),
        (
            mark.LocalPath,
            f"""{FILES} init_from model.name chat.template selector.encoder segmenter.name
            branch_from image_encoder.name teacher.name""",
        ),
        (
            mark.FreeOnResume,
            f"""{INCIDENTAL} {FILES} sampler data.encoding optimizer.micro_batch_size media.cache_gb
            callbacks environment.timeout lr.on_extension
            execution.gradient_checkpointing sampling.batch_size reward.{{timeout,retries,on_error}}
            model.{{api_key_env,base_url,concurrency,timeout,outage_timeout,retries}}
            judge.{{api_key_env,base_url,concurrency,timeout,outage_timeout,retries}}
            teacher.{{api_key_env,base_url,concurrency,timeout,outage_timeout,retries}}""",
        ),
        (
            mark.UsedByCollect,
            f"""{MACHINE} data model reader reward collect grpo.group_size
            selector.{{encoder,shots,pool,pool_size}}""",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_keys_of_each_marker(marker, expected):
    assert set(keys_with(marker)) == expand(expected)


@pytest.mark.parametrize(
    ("schema", "predict", "evaluate"),
    [
        (SelectorConfig, f"{SELECTOR} reader.{{instruction,template}}", f"{SELECTOR} model reader"),
        (LanguageConfig, LANGUAGE, f"{LANGUAGE} judge sampling.{{temperature,top_p,top_k,min_p}}"),
    ],
    ids=["selector", "language"],
)
def test_what_may_change_when_a_finished_run_is_used(schema, predict, evaluate):
    predict_keys = mark.marked_keys(mark.FreeOnPredict, schema)
    evaluate_keys = mark.marked_keys(mark.FreeOnEvaluate, schema)
    assert outermost(predict_keys) == expand(f"{predict} trainer.accelerator")
    assert outermost(evaluate_keys) == expand(f"{evaluate} {EVALUATE}")


UNUSED = {
    "": {
        "it is for generated images": "data.scenes",
        "lr=constant does not decay": "lr.floor",
        "one process waits for no other": "trainer.timeout_minutes",
        "a selection is never truncated": "grpo.mask_truncated",
        "there is no image_encoder": "media data.media_root",
        "it is for Lever-Plus files, given as data.rollouts and data.embeddings": (
            "data.{keep_fallback,rescale_scores}"
        ),
    },
    f"{STORED} lr=cosine trainer=ddp kl=none image_encoder=dinov2_small": {
        "kl=none has no KL term": "kl.beta",
        "a selection is never truncated": "grpo.mask_truncated",
        "it is for the generated text": "data.sample",
        "the stored groups come from data.rollouts": "collect grpo.group_size",
        "data.embeddings takes the place of text and the reader": """image_encoder model reader
            selector.{encoder,use_answers}
            data.{train,val,test,input_column,prompt_columns,target_column,task_column}""",
    },
    "experiment=custom lr=cosine trainer=ddp data.kind=video_qa lora.r=0": {
        "reward.functions does not list judge": "judge",
        "lora.r=0 trains every weight": "lora.{alpha,targets}",
        "only negative_points and refine_mask make masks": "segmenter",
        "Qwen-VL's rows have fixed fields": "data.{input_column,prompt_columns,target_column}",
        "the rows are not BBQ's": "data.bbq_reply",
    },
    "experiment=custom lr=cosine trainer=ddp data.kind=fairness_hallucination init_from=.": {
        "reward.functions does not list judge": "judge",
        "init_from's adapter has its own": "lora.{alpha,targets}",
        "only negative_points and refine_mask make masks": "segmenter",
        "it is for generated clips": "data.sample",
        "BBQ and HaluEval rows have fixed fields": (
            "data.{input_column,prompt_columns,target_column,task_column}"
        ),
    },
}
for line, by_reason in UNUSED.items():
    by_reason["eval.samples is 0"] = "eval.temperature"
    by_reason["checkpoint.every_steps is null"] = "checkpoint.keep"
    if "custom" not in line:
        reason = "a selector has an exact KL and a fixed length"
        by_reason[reason] = "grpo.{kl_bias_correction,overlong_share}"
    else:
        by_reason["teacher.name is not set"] = """teacher.{base_url,weight,reward_weight}
            teacher.{api_key_env,concurrency,timeout,retries,outage_timeout}"""
        reason = "there is no environment.tools, environment.factory or environment.agent"
        by_reason[reason] = (
            "environment.{max_turns,max_observation_tokens,images,timeout,concurrency}"
        )
RCE = "rce.{lr,temp_start,temp_end,prompts_per_step,skip_failed_groups,eval_every}"
SKIPPED = {
    "": {},
    "rce.epochs=0 grpo.mode=online": {"rce.epochs=0 skips RCE": f"{RCE} collect"},
    f"{STORED} rce.epochs=0": {
        "rce.epochs=0 skips RCE": RCE,
        "the file's groups decide that, but for new queries": "selector.{pool,pool_size,shots}",
    },
    "experiment=custom grpo.max_steps=0": {
        "sft.max_steps=0 skips SFT": "sft.{lr,prompts_per_step,eval_every}",
        "GRPO is skipped": """method loss advantage clip kl lr curriculum
            grpo.{mode,online_steps,lr,prompts_per_step,updates_per_rollout,ratio,reduction}
            grpo.{entropy_coef,mask_truncated,resample_rounds,eval_every}
            grpo.{kl_bias_correction,overlong_share}""",
    },
}


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [*((mark.Unused, line) for line in UNUSED), *((mark.Skipped, line) for line in SKIPPED)],
)
def test_why_a_setting_has_no_effect(kind, overrides, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").touch()
    monkeypatch.chdir(tmp_path)
    keys_by_reason = (UNUSED if kind is mark.Unused else SKIPPED)[overrides]
    expected = {key: reason for reason, keys in keys_by_reason.items() for key in expand(keys)}
    assert mark.unused_settings(composed(*overrides.split()), kind) == expected


def test_a_disabled_doctor_leaves_only_its_switch_in_use():
    config = composed("doctor.enabled=false")
    reasons = mark.unused_settings(config, mark.Unused)
    in_use = [key for key in config.doctor.model_dump() if f"doctor.{key}" not in reasons]
    assert (in_use, reasons["doctor.window"]) == (["enabled"], "doctor.enabled=false")


def test_a_field_that_is_declared_again_keeps_its_inherited_markers():
    class Base(Section):
        file: Annotated[str, mark.LocalPath]

    class Derived(Base):
        file: Annotated[str, mark.FreeOnPredict]

    class Root(Section):
        section: Derived | None

    for marker in (mark.LocalPath, mark.FreeOnPredict, mark.FreeOnEvaluate):
        assert mark.marked_keys(marker, Root) == ["section.file"]
    assert mark.marked_keys(mark.FreeOnPredict, Base) == []
