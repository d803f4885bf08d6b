import math

import pytest
import torch

from lever_grpo.algorithm import lr_factor, rce_loss, rce_temperature, rce_weights


def test_weights_are_a_softmax_over_the_scored_samples():
    assert rce_weights([2 * math.log(3), None, 0], 2).tolist() == pytest.approx([0.75, 0, 0.25])
    assert rce_weights([None, None], 2).tolist() == [0, 0]


def test_a_group_of_one_is_supervised_cross_entropy():
    log_probs, mask = torch.tensor([[0.5, 0.25, 0]]).log(), torch.tensor([[True, True, False]])
    assert float(rce_loss(log_probs, mask, rce_weights([0.0], 0.5))) == pytest.approx(math.log(8))


def test_the_temperature_falls_linearly_over_the_stage():
    assert [rce_temperature(step, 4, 2.0, 0.5) for step in range(4)] == [2.0, 1.5, 1.0, 0.5]
    assert rce_temperature(0, 1, 2.0, 0.5) == 2.0


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (("constant",), [1, 1, 1, 1]),
        (("linear",), [1, 0.75, 0.5, 0.25]),
        (("cosine",), [1, 0.85355, 0.5, 0.14645]),
        (("linear", 2, 0.5), [1 / 3, 2 / 3, 1, 0.75]),
    ],
)
def test_learning_rate_schedules(settings, expected):
    assert [lr_factor(i, 4, *settings) for i in range(4)] == pytest.approx(expected, abs=1e-5)
