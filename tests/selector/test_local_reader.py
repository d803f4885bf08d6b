import gc
import itertools
import json
from dataclasses import replace

import pytest
import torch

from lever_grpo.config.schema import LocalModel
from lever_grpo.config.selector import Prompting
from lever_grpo.data.rows import Row
from lever_grpo.selector.prompts import PromptFormatter
from lever_grpo.selector.readers import local
from lever_grpo.selector.readers.cached import CachedReader
from lever_grpo.selector.readers.decoding import PlainDecoder, TreeDecoder
from lever_grpo.selector.readers.tree import Node
from tests.support import models

ROWS = [
    Row("Who wrote Emma?", ("person",)),
    Row("Where is the tallest tower of Pisa?", ("place of interest",)),
    Row("Who is she?", ("person", "somebody", "person")),
    Row("When?", ("time",)),
]
PROMPTER = PromptFormatter(
    Prompting(instruction="Name it.", template="{input}\\nLabel: {answer}\\n", max_new_tokens=None)
)
REQUESTS = [PROMPTER.request(picks, query) for *picks, query in itertools.permutations(ROWS, 3)]


def make_reader(name, max_new_tokens=6):
    settings = LocalModel(kind="local", name=str(name), dtype="float32", trust_remote_code=False)
    tokens = local.ReaderTokenizer(settings)
    return local.LocalReader(settings, tokens, max_new_tokens, torch.device("cpu"))


def read(reader, requests=REQUESTS):
    readings = {}
    reader.read(requests, readings.update)
    return [readings[i] for i in range(len(requests))]


def count_tokens(reader):
    counts = []
    embedding = reader.decoder.tree.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(local, "_BATCH_TOKENS", 300)
    monkeypatch.setitem(local._TOKENS_PER_PASS, "cpu", 100)


def test_the_first_pick_stands_next_to_the_query():
    request = PROMPTER.request([ROWS[3], ROWS[2]], Row("{answer} ${x}", ("b", "a", "b")))
    shown = "Who is she?\nLabel: person\nWhen?\nLabel: time\n"
    assert request.prompt == f"Name it.\n\n{shown}{{answer}} ${{x}}\nLabel:"
    assert request.answers == (" a", " b")


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    "family", ["Llama", "Qwen2", pytest.param("real", marks=pytest.mark.downloads)]
)
def test_the_tree_reads_as_generate_and_a_scoring_pass_do(tmp_path, family):
    real = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reader = make_reader(real if family == "real" else models.save_causal(tmp_path, family))
    assert isinstance(reader.decoder, TreeDecoder)
    requests = REQUESTS[::2]
    tree = read(reader, requests)
    reader.decoder = PlainDecoder(reader.decoder.tree.model, reader.decoder.stop)
    plain = read(reader, requests)
    assert [reading.text for reading in tree] == [reading.text for reading in plain]
    assert len({reading.text for reading in tree}) > 1
    expected = pytest.approx([reading.probability for reading in plain], rel=1e-3, abs=0)
    assert [reading.probability for reading in tree] == expected


def test_the_probability_covers_the_answers_tokens_alone_and_sums_over_answers(llama):
    reader, prompt = make_reader(llama), REQUESTS[0].prompt
    model, tokenizer = reader.decoder.tree.model, reader.tokens.tokenizer

    def probability(answer):
        ids, start = tokenizer(prompt + answer).input_ids, len(tokenizer(prompt).input_ids)
        steps = model(torch.tensor([ids])).logits[0, :-1].softmax(-1)[range(len(ids) - 1), ids[1:]]
        return steps[start - 1 :].prod().item()

    [reading] = read(reader, [replace(REQUESTS[0], answers=(" buy it", " get it"))])
    expected = probability(" buy it") + probability(" get it")
    assert reading.probability == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.usefixtures("small_batches")
def test_no_prefix_is_computed_twice(llama):
    reader = make_reader(llama, max_new_tokens=1)
    tokenized, counts = (
        [reader.tokens.tokenize(request) for request in REQUESTS],
        count_tokens(reader),
    )
    read(reader)
    texts = [
        request.prompt + branch
        for request in tokenized
        for branch in request.answers + request.guesses
    ]
    assert len(counts) > 5
    assert sum(counts) == len({text[: n + 1] for text in texts for n in range(len(text))})


@pytest.mark.usefixtures("small_batches")
def test_states_are_freed_without_the_garbage_collector(llama):
    reader = make_reader(llama)
    gc.collect()
    gc.disable()
    try:
        read(reader)
        assert sum(type(instance) is Node for instance in gc.get_objects()) < 400
    finally:
        gc.enable()


def test_a_cached_prompt_needs_no_model_and_other_settings_miss(llama, tmp_path):
    first = make_reader(llama)
    counts = count_tokens(first)
    answers = CachedReader(first, tmp_path).read(REQUESTS[:1] * 5)
    alone = make_reader(llama)
    once = count_tokens(alone)
    read(alone, REQUESTS[:1])
    assert counts == once

    same, longer = make_reader(llama), make_reader(llama, max_new_tokens=7)
    assert CachedReader(same, tmp_path).read(REQUESTS[:1]) == answers[:1]
    CachedReader(longer, tmp_path).read(REQUESTS[:1])
    assert ["decoder" in vars(reader) for reader in (same, longer)] == [False, True]


def test_a_sliding_window_takes_the_plain_path(tmp_path, capsys):
    reader = make_reader(models.save_causal(tmp_path, "Mistral", sliding_window=4))
    assert len(read(reader, REQUESTS[:3])) == 3
    assert "plain, slower path" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 9.0, "repetition_penalty": 5.0, "use_cache": False},
        {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True},
        {"suppress_tokens": list(range(2, 200)), "forced_eos_token_id": 1, "max_length": 2},
        {"no_repeat_ngram_size": 1, "stop_strings": ["a"], "max_time": 0.0},
    ],
)
def test_the_plain_decoder_ignores_a_checkpoints_generation_settings(tmp_path, settings):
    folder = models.save_causal(tmp_path, "Mistral", sliding_window=4)
    expected = read(make_reader(folder), REQUESTS[:3])
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    reader = make_reader(folder)
    assert read(reader, REQUESTS[:3]) == expected
    assert settings.items() <= reader.decoder.model.generation_config.to_dict().items()


def test_a_control_token_in_a_row_stays_text(llama):
    tokenized = make_reader(llama).tokens.tokenize(replace(REQUESTS[0], prompt="a </s><s> b"))
    assert [token for token in tokenized.prompt if token < 2] == [0]
