"""Every packing of a linear layer computes what `F.linear` does."""

import pytest
import torch
import torch.nn.functional as F

from lever_grpo.models import onednn_linear, packed_linear

pytestmark = pytest.mark.skipif(
    not onednn_linear.suits(torch.empty(256, 256)), reason="this CPU has no oneDNN kernel"
)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize(
    ("published_as", "is_frozen", "largest", "packing"),
    [
        (torch.bfloat16, True, 1.0, packed_linear.Float16Packed),
        (torch.bfloat16, False, 1.0, packed_linear.OneDnnPacked),
        (torch.bfloat16, True, 2.0**17, packed_linear.OneDnnPacked),  # beyond float16's range
        (torch.float32, True, 1.0, packed_linear.OneDnnPacked),
    ],
)
def test_a_weight_is_halved_only_when_that_loses_nothing(
    published_as, is_frozen, largest, packing, rows
):
    torch.manual_seed(0)
    weight, bias = (torch.randn(300, 256) / 16).to(published_as).float(), torch.randn(300)
    weight[0, 0] = largest
    inputs, other = torch.randn(rows, 256), torch.randn(rows, 300)
    layer, truth = packed_linear.pack(weight, bias, is_frozen), F.linear(inputs, weight, bias)
    assert type(layer) is packing
    torch.testing.assert_close(layer(inputs), truth)
    torch.testing.assert_close(layer.silu(inputs), F.silu(truth))
    torch.testing.assert_close(layer.times(inputs, other), truth * other)
    torch.testing.assert_close(layer.plus(inputs, other), truth + other)
