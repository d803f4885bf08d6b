import json
from types import SimpleNamespace

import pytest

from lever_grpo import UserError
from lever_grpo.selector.data.group_file import GroupFile
from lever_grpo.selector.rewards import REWARDS

SCORED = {
    "pointer": [40, 8],
    "gen_method": "beam",
    "vqa_correct": 1,
    "vqa_acc_score": 0.6,
    "vqa_gt_prob": 0.2,
    "vqa_rel_score": 1.0,
    "vqa_eval_mode": "vqaEval",
    "eval_failed": False,
}


def beams(*scores, rows=([40, 8, 17], [3, 8, 17])):
    return {"17": {"id_list": rows, "score_list": scores}}


def scored(*changes, **more):
    return {"17": {"pointer_candidates": [SCORED | change for change in changes], **more}}


@pytest.fixture
def read(tmp_path):
    def read(document, reward="hard_plus_gtprob", shots=2, **settings):
        path = tmp_path / "groups.json"
        path.write_text(document if isinstance(document, str) else json.dumps(document))
        flags = dict.fromkeys(["skip_bad_rows", "keep_fallback", "rescale_scores"], False)
        flags["encoding"] = None
        [stored] = GroupFile(SimpleNamespace(rollouts=path, **flags | settings)).groups(60, shots)
        group = stored.to_group(None, REWARDS[reward])
        return (
            stored.pool,
            [list(rollout.actions[::-1]) for rollout in group.rollouts],
            group.rewards,
        )

    return read


def test_beams(read, capsys):
    group = read({"_meta": {"note": 1}} | beams(0.046, 0.031))
    assert group == ([3, 8, 40], [[40, 8], [3, 8]], [0.046, 0.031])
    assert "Warning" not in capsys.readouterr().err


def test_ascending_beams_get_a_warning(read, capsys):
    read(beams(0.1, 0.9))
    assert "scores ascend" in capsys.readouterr().err


def test_tiny_beam_scores_get_an_offer_to_rescale(read, capsys):
    read(beams(3e-7, 1e-7))
    assert "data.rescale_scores=true" in capsys.readouterr().err
    assert read(beams(3e-7, 1e-7), rescale_scores=True)[2] == [1, 0]


def test_scored_groups(read):
    assert read(scored({})) == ([8, 40], [[40, 8]], [1.2])


def test_a_missing_correct_comes_from_the_accuracy(read):
    assert read(scored({"vqa_correct": None, "vqa_gt_prob": None}), "hard_plus_soft")[2] == [1.6]


def test_with_a_pool_a_pointer_is_a_position(read):
    entry = {"pointer": [2, 1], "pointer_global": [40, 8], "vqa_acc_score": 0.0}
    document = {"17": {"candidate_pool_ids": [3, 8, 40, 55], "pointer_candidates": [entry]}}
    assert read(document, "hard_plus_soft") == ([3, 8, 40, 55], [[40, 8]], [0])


def test_failures_are_dropped_and_counted(read, capsys):
    modes = [{"vqa_eval_mode": mode} for mode in ("error", "fallback")]
    document = scored({}, {"eval_failed": True}, *modes, {"pointer": [17, 8]})
    assert len(read(document)[1]) == 1
    warnings = capsys.readouterr().err
    for expected in ("2 selections whose", "1 selections scored by", "1 selections that hold"):
        assert expected in warnings
    assert len(read(document, keep_fallback=True)[1]) == 2


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (json.dumps(scored({}))[:-20], "the JSON is cut off"),
        ([1], "expected a JSON object"),
        ({}, "no usable groups"),
        ({"17": {}}, "query 17: it has neither"),
        ({"60": scored({})["17"]}, "query 60: the key has 60, which is out of range 0..59"),
        (
            scored({}, {"pointer": [1, 60]}),
            "query 17: the pointer of selection 2 has 60, which is out",
        ),
        (scored({"pointer": [-1, 2]}), "query 17: .* has -1, which is out of range"),
        (scored({"pointer": [1.5, 2]}), "query 17: .* must hold whole numbers"),
        (scored({"pointer": [8, 8]}), "query 17: selection 1 picks one id twice"),
        (scored({"pointer": [8]}), "query 17: its pool of 1 is smaller than selector.shots=2"),
        (scored({"vqa_gt_prob": None}), "query 17, selection 1: the reward needs vqa_gt_prob"),
        (scored({"vqa_gt_prob": "high"}), "query 17: vqa_gt_prob of selection 1 must be a finite"),
        (scored({}, candidate_pool_ids=[8, 40]), "query 17: .* into its pool, has 40"),
        (
            scored({"pointer": [0, 1], "pointer_global": [40, 8]}, candidate_pool_ids=[8, 40]),
            r"query 17: .* names the ids \[8, 40\], but its pointer_global is \[40, 8\]",
        ),
        (beams(1), "query 17: .* lists of one length"),
        (beams(1, rows=[[40, 8, 3]]), "query 17: beam 1 must be demonstrations and then the query"),
        ({"_meta": {"bank_fingerprint": "", "format_version": 99}}, "has format version 99"),
    ],
)
def test_a_bad_file_is_named_with_the_query_and_the_cause(read, document, expected):
    with pytest.raises(UserError, match=f"groups.json.*{expected}"):
        read(document)


def test_the_file_follows_data_encoding(read):
    with pytest.raises(UserError, match="not valid ascii"):
        read('{"_note": "é"}', encoding="ascii")


def test_bad_groups_can_be_skipped(read, capsys):
    assert read(scored({}) | {"99": {}}, skip_bad_rows=True)[2] == [1.2]
    assert "Skipped 1 bad rows" in capsys.readouterr().err
