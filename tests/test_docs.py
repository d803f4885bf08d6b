"""The manual says what the code does."""

import re
import shlex
import typing
from collections import defaultdict

import pytest
import yaml
from pydantic import BaseModel

from lever_grpo.config.files import CONF
from lever_grpo.config.keys import flatten
from lever_grpo.config.parse import SCHEMAS, refuse_idle
from tests.support.commands import composed

ROOT = CONF.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROWS = [
    [re.findall("`([^`]+)`", cell) for cell in line.split("|")[1:3]]
    for line in (ROOT / "docs" / "config.md").read_text().splitlines()
    if line.startswith("| `")
]
GROUPS = {names[0][:-1]: options for names, options in ROWS if names[0].endswith("=")}
NO_SETTING = re.compile(r"hydra\.|sweep=|.*=NAME|[^\[]*,")  # Hydra's own, blanks and sweeps
DEFAULTS = {key: values for names, values in ROWS for key in names if not key.endswith("=")}


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    inner = () if typing.get_origin(annotation) is dict else typing.get_args(annotation)
    return [section for one in inner for section in sections_in(one)]


def keys_of(schema, prefix=""):
    for name, field in schema.model_fields.items():
        sections = sections_in(field.annotation)
        yield from (key for one in sections for key in keys_of(one, f"{prefix}{name}."))
        yield from [] if sections else [prefix + name]


def test_the_reference_has_every_key_of_the_schema_and_no_other():
    assert set(DEFAULTS) == {key for schema in SCHEMAS.values() for key in keys_of(schema)}


def test_the_reference_has_every_option_of_each_group():
    folders = {path.name: path for path in CONF.iterdir() if any(path.glob("*.yaml"))}
    folders |= {"experiment": ROOT / "experiments", "sweep": ROOT / "sweeps"}
    folders |= {"hydra/launcher": CONF / "hydra" / "launcher"}
    del folders["task"], folders["folders"]  # which experiments and sweeps choose
    found = {name: {file.stem for file in path.glob("*.yaml")} for name, path in folders.items()}
    assert {name: set(options) for name, options in GROUPS.items()} == found


def test_the_reference_has_the_real_defaults():
    """A key that the default options lack has that of the first option to bring it."""
    defaults = defaultdict(list)
    for line in ([], ["experiment=custom"]):
        for key, value in flatten(composed(*line).model_dump(exclude_unset=True)).items():
            defaults[key] += [value] * (value not in defaults[key])
    for group in ("advantage", "kl", "lr", "curriculum", "reward", "trainer", "model"):
        for option in GROUPS[group]:
            for key, value in yaml.safe_load((CONF / group / f"{option}.yaml").read_text()).items():
                defaults.setdefault(f"{group}.{key}", [value])
    stated = {key: [*map(yaml.safe_load, values)] for key, values in DEFAULTS.items() if values}
    assert stated == {key: defaults.get(key, [{}]) for key in stated}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_training_command_has_settings_that_hold(page):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"^[^`|#\n]*lever.grpo[. ](?:train|doctor) (.*)", text, re.M):
        words = [one for one in shlex.split(line, comments=True) if re.match(r"[\w.+]+=", one)]
        words = [one for one in words if not NO_SETTING.match(one)]
        refuse_idle(composed(*words), [one.partition("=")[0] for one in words])
