import math

import pytest
import torch

pytest.importorskip("accelerate")
from ghostprefix.training.trainer import excess


def test_only_a_token_over_three_medians_costs_and_padding_does_not_count():
    states = torch.tensor([[-30.0, 1, 2, 1, 1], [2, 1, 1, 900, 900]])[..., None].requires_grad_()
    loss = excess(states, torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(10) / 2)
    assert states.grad.nonzero().tolist() == [[0, 0, 0]]
