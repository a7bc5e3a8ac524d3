"""The last multiplication of a step's gradient."""

import pytest
import torch
from torch import nn

from samestep.distributed.communicator import Communicator
from samestep.engine.gradients import Gradients
from samestep.modules.wrappers import Modules


@pytest.mark.parametrize("factor", [1 / 3, 0.7, 1e-42, 1e39])
@pytest.mark.parametrize("second", [torch.float32, torch.float64, torch.bfloat16])
def test_it_has_the_bits_of_torchs_product_with_a_number(factor, second):
    model = nn.Sequential(nn.Linear(37, 5), nn.Linear(5, 37, dtype=second))
    model.scale = nn.Parameter(torch.ones(()))
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    expected = [parameter.grad.clone() for parameter in parameters]
    torch._foreach_mul_(expected, factor)
    gradients = Gradients(Communicator(), Modules([model]), parameters, is_cut=False, bitwise=False)
    gradients.finish(factor)
    torch.testing.assert_close([each.grad for each in parameters], expected, rtol=0, atol=0)
