import copy

import pytest
import torch

from lever_grpo.models.onednn_linear import OneDnnLinear, use_onednn


@pytest.mark.parametrize("rows", [1, 3, 16, 200])
@pytest.mark.parametrize("trained", [True, False])
def test_values_and_gradients_are_those_of_a_plain_linear_layer(rows, trained):
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 320).requires_grad_(trained)
    use_onednn(fast := copy.deepcopy(plain))
    inputs, upstream = (
        torch.randn(rows, 1, 512)[..., ::2].requires_grad_(),
        torch.randn(rows, 1, 320),
    )
    results = [
        (
            outputs := layer(inputs),
            *torch.autograd.grad(
                outputs, [inputs, *layer.parameters()][: 1 + 2 * trained], upstream
            ),
        )
        for layer in (plain, fast)
    ]
    assert type(fast) is OneDnnLinear
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), plain(inputs), atol=1e-5, rtol=1e-4)
