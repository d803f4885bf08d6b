"""The manual says what the code does."""

import re
from collections import defaultdict

import pytest
import yaml

from lever_grpo.config.devices import Devices
from lever_grpo.config.files import CONF, group_options
from lever_grpo.config.keys import flatten
from tests.support.claim_checks import ROOT, schema_types, untrue_claims
from tests.support.commands import composed
from tests.support.manual import claims_in

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The inline code in the first two cells of each row of the settings reference.
REFERENCE_ROWS = [
    [re.findall("`([^`]+)`", cell) for cell in line.split("|")[1:3]]
    for line in (ROOT / "docs" / "config.md").read_text().splitlines()
    if line.startswith("| `")
]
GROUPS = {names[0][:-1]: options for names, options in REFERENCE_ROWS if names[0].endswith("=")}
DEFAULTS = {key: values for keys, values in REFERENCE_ROWS for key in keys if not key.endswith("=")}


def test_the_reference_has_every_key_of_the_schema_and_no_other():
    assert set(DEFAULTS) == set(schema_types())


def test_the_reference_has_every_option_of_each_group():
    assert {name: sorted(options) for name, options in GROUPS.items()} == group_options()


def test_the_reference_has_the_real_defaults():
    """A key that the default options lack takes its default from the first option that has it."""
    defaults = defaultdict(list)
    for overrides in ([], ["experiment=custom"]):
        for key, value in flatten(composed(*overrides).model_dump(exclude_unset=True)).items():
            defaults[key] += [value] * (value not in defaults[key])
    groups = (
        "loss",
        "advantage",
        "kl",
        "lr",
        "curriculum",
        "reward",
        "trainer",
        "model",
        "sampler",
    )
    for group in groups:
        for option in GROUPS[group]:
            for key, value in yaml.safe_load((CONF / group / f"{option}.yaml").read_text()).items():
                defaults.setdefault(f"{group}.{key}", [value])
    for name, field in Devices.model_fields.items():  # `+` adds those that no file has
        defaults.setdefault(f"trainer.{name}", [field.default])
    stated = {key: [*map(yaml.safe_load, values)] for key, values in DEFAULTS.items() if values}
    assert stated == {key: defaults.get(key, [{}]) for key in stated}


def test_the_reference_has_each_language_experiment_as_it_is():
    page = (ROOT / "docs" / "config.md").read_text()
    for name in GROUPS["experiment"]:
        if (config := composed(f"experiment={name}", "data.train=null")).task == "language":
            grpo, [row] = config.grpo, re.findall(rf"^\| {name} \| (.*) \|$", page, re.M)
            model, *numbers = row.split(" | ")
            assert config.model.name.endswith(f"/{model}")
            assert list(map(float, numbers)) == [
                *(config.lora.r, config.sft.max_steps, grpo.max_steps, grpo.prompts_per_step),
                *(grpo.group_size, config.sampling.max_new_tokens, grpo.lr),
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_true_to_the_code(page):
    claims = claims_in(page.read_text())
    assert any(claim.kind != "link" for claim in claims), "the page has no code to check"
    failures = untrue_claims(claims, page)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    "markdown",
    [
        "[a page](docs/missing.md)",
        "[a heading](docs/runs.md#missing)",
        "`grpo.lrr`",
        "`grop.lr`",
        "`grpo.lrr=1e-4`",
        "`grpo.lr=-1`",
        "`grpo.ratio=word`",
        "`advantage=zscor`",
        "`evaluate run=DIR [data.tests=FILE]`",
        "`stages/missing.py`",
        "`MissingClass`",
        "`lever_grpo.missing(run)`",
        "`make missing`",
        "`pip install -e '.[missing]'`",
        "`python benchmarks/missing.py`",
        "`python benchmarks/kills.py --missing`",
        "```bash\npython -m lever_grpo.missing\n```",
        "```bash\npython -m lever_grpo.compare DIR --missing\n```",
        "```bash\npython -m lever_grpo.predict run=DIR \\\n    inputs=a.csv\n```",
        "```bash\nlever-grpo train experiment=math selector.shots=3\n```",
        '```bash\nMORE="grpo.lrr=1"\nlever-grpo train $MORE\n```',
        "```python\ndef broken(:\n```",
        "```python\nfrom lever_grpo.algorithm import missing\n```",
        "```json\n{1: 2}\n```",
    ],
)
def test_a_planted_mistake_is_found(markdown):
    assert len(untrue_claims(claims_in(markdown), README)) == 1
