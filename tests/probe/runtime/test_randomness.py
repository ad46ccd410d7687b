import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stepwatch.probe.runtime import randomness
from support.watching import classification, fit, loader_of


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn])
def test_each_steps_state_gives_that_steps_draws_again(draw):
    states = randomness.StateOfEachStep()
    steps = [(states.take(), [draw() for _ in range(n % 3 % 2)], torch.rand(()).item()) for n in range(12)]
    for state, draws, from_torch in steps:
        randomness.restore(state)
        assert ([draw() for _ in draws], torch.rand(()).item()) == (draws, from_torch)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
@pytest.mark.parametrize("bad_step", [1, 4])
def test_a_model_that_draws_outside_torch_takes_the_same_path_again(watch, draw, bad_step):
    class Dropping(nn.Linear):
        def forward(self, x):
            drawn.append(draw())
            # Only the number of the first run makes it fail.
            return super().forward(x) + torch.tensor(-1.0 if drawn[bad_step - 1 :][:1] == drawn[-1:] else 1.0).sqrt()

    def loss_of(output, labels):
        # The loop draws too, as for mixup.
        draw()
        return F.cross_entropy(output, labels)

    drawn = []
    assert watch(lambda: fit(Dropping(6, 4), loader_of(*classification(48)), loss_of, epochs=1)).fault.op == "sqrt"
