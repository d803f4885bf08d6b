import pytest

from lever_grpo.config.files import CONF
from lever_grpo.config.parse import parse
from lever_grpo.models import pretrained
from lever_grpo.runs.migration.records import migrated
from lever_grpo.runs.settings_file import config_to_dict
from tests.support.commands import composed, finish, refusal, start

OPTIONS = [f"{file.parent.name}={file.stem}" for file in sorted(CONF.glob("*/*.yaml"))]
OPTIONS += [f"experiment={file.stem}" for file in sorted(CONF.parent.glob("experiments/*.yaml"))]
OPTIONS += [f"sweep={file.stem}" for file in sorted(CONF.parent.glob("sweeps/*.yaml"))]
OPTIONS.remove("folders=named")  # the sweeps' own
NEEDS = {
    "model=endpoint": ["model.name=m", "model.base_url=http://127.0.0.1:1/v1"],
    "curriculum=adaptive": ["grpo.mode=online"],
    "task=language": ["experiment=custom"],
    "sampler=vllm": ["experiment=custom"],
    "reward=functions": ["experiment=custom"],
    "segmenter=sam2_tiny": ["experiment=negative_points"],
    "segmenter=sam2_large": ["experiment=negative_points"],
    **{option: ["data.train=[a,b]"] for option in OPTIONS if option.endswith("_full")},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_survives_being_stored(option):
    config = composed(option, *NEEDS.get(option, []))
    assert parse(migrated(config_to_dict(config))) == config


def test_a_stored_config_gets_the_keys_added_since():
    stored = config_to_dict(composed("grpo.lr=0.5"))
    del stored["grpo"]["resample_rounds"], stored["doctor"]
    assert parse(migrated(stored)) == composed("grpo.lr=0.5")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("grpo.lrr=1e-4", "There is no setting grpo.lrr. Did you mean grpo.lr?"),
        ("+grpo.nonsense=1", "There is no setting grpo.nonsense."),
        ("+output=x", "exists only with the collect command"),
        ("lr=1e-5", "For a number, write grpo.lr=1e-5."),
        ("kl=0", "kl=0 is not one of: adaptive, fixed, none. For a number, write kl.beta=0."),
        ("curriculum=true", "curriculum=true is not one of"),
        ("reward.functions=[r.py:r]", "An experiment such as experiment=custom sets that."),
        ("advantge=rank", "Did you mean advantage?"),
        (
            "advantage=zscor",
            "advantage=zscor is not one of: batch_zscore, centered, rank, rloo, zscore.",
        ),
        ("advantage.ties=position", "advantage.ties exists only with advantage=rank."),
        ("+advantage.ties=position", "The settings under advantage do not fit zscore"),
        ("advantage.name=median", "advantage.name=median is neither"),
        ("advantage.name=missing.py:f", "Can't load missing.py:f"),
        ("kl=none kl.beta=0.1", "kl.beta exists only with kl=adaptive or kl=fixed."),
        ("reward=hard_only +reward.soft_weight=2", "do not fit hard_only"),
        ("grpo.lr=-1", "grpo.lr=-1 is not allowed"),
        ("grpo.lr=nan", "grpo.lr=nan is not allowed"),
        ("grpo.lr=fast", "grpo.lr='fast' is not allowed"),
        ("grpo.epochs=true", "epochs can't be true"),
        ("grpo.group_size=1", "grpo.group_size=1 is not allowed"),
        ("grpo.epochs=null", "can't both be null"),
        ("grpo.max_steps=3 grpo.updates_per_rollout=2", "must be a multiple"),
        ("grpo.mode=online grpo.online_steps=2", "needs grpo.mode=offline"),
        ("clip.low=1.5", "clip.low=1.5 is not allowed"),
        ("kl=adaptive kl.beta=9", "between kl.min_beta and kl.max_beta"),
        ("selector.pool_size=2 selector.shots=3", "smaller than the number of picks"),
        ("reader.template=Q", "it needs {input}"),
        ("collect.methods=[best]", "collect.methods"),
        ("trainer.devices=2", "need trainer=ddp"),
        ("trainer=ddp --multirun", "this job of the --multirun has 1"),
        ("trainer=fsdp trainer.stage=3", "trainer.stage exists only with trainer=deepspeed"),
        ("trainer=fsdp +trainer.stage=3", "trainer.stage needs trainer=deepspeed"),
        ("trainer=deepspeed trainer.offload_parameters=true", "needs trainer.stage=3"),
        ("+trainer.timeout_minutes=5", "would have no effect"),
        ("experiment=math trainer=deepspeed model.dtype=float16", "bfloat16 or float32"),
        ("model=endpoint", "model.name needs a value"),
        ("~grpo.lr", "The setting grpo.lr is missing."),
        ("+lr.floor=0.1", "lr.floor would have no effect"),
        ("data.embeddings=e.pt", "needs data.rollouts"),
        ("data.embeddings=e.pt data.rollouts=r.json grpo.mode=online", "needs text"),
        ("data.embeddings=e.pt data.rollouts=r.json model.name=x", "model.name would have no"),
        ("data.rollouts=r.json grpo.group_size=4", "grpo.group_size would have no effect"),
        ("data.train=missing.csv", "missing.csv: there is no such file."),
        ("resume=nowhere", "is not a run folder"),
        ("init_from=nowhere", "holds no finished run"),
        ("lora.r=8", "lora.r exists only with task=language."),
        ("experiment=math rce.lr=1", "rce.lr exists only with task=selector."),
        ("experiment=math grpo.mode=offline", "needs grpo.mode=online"),
        ("experiment=math sampling.min_new_tokens=21", "is above sampling.max_new_tokens"),
        ("experiment=math reward.weights=[1]", "1 values for 2 functions"),
        ("experiment=math reward.functions=[judge]", "needs judge.name and judge.base_url"),
        ("experiment=math reward.functions=[bbq]", "bbq is neither FILE.py:FUNCTION"),
        ("experiment=math judge.name=x", "judge.name would have no effect"),
        ("experiment=math lora.r=0 lora.alpha=4", "lora.alpha would have no effect"),
        ("experiment=math data.kind=chess", "data.kind=chess is not one of"),
        ("experiment=video_qa_full data.train=a kl=none kl.beta=1", "kl.beta would have no effect"),
        ("grpo.lr=(", "Can't read the settings"),
    ],
)
def test_a_mistake_is_refused_before_any_model_loads(overrides, expected, monkeypatch):
    monkeypatch.setattr(pretrained, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    assert expected in refusal("train", *overrides.split())


def test_a_mistake_gets_one_line_and_status_one():
    output = finish(start("train", "grpo.lr=0"), status=1)
    assert output == "Error: grpo.lr=0 is not allowed: it should be greater than 0.\n"
