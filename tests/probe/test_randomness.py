import random

import numpy as np
import pytest
import torch

from stepwatch.probe.runtime import randomness


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn])
def test_each_steps_state_gives_that_steps_draws_again(draw):
    states = randomness.StateOfEachStep()
    steps = [(states.take(), [draw() for _ in range(n % 3 % 2)], torch.rand(()).item()) for n in range(12)]
    for state, draws, from_torch in steps:
        randomness.restore(state)
        assert ([draw() for _ in draws], torch.rand(()).item()) == (draws, from_torch)
