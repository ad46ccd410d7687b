"""DQN from a replay buffer of TensorDicts. One stored reward is NaN."""

import torch
from common import BUG, GUILTY, finish, update
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

rewards, is_over = torch.rand(96, 1), torch.zeros(96, 1, dtype=torch.bool)
if BUG:
    rewards[GUILTY] = float("nan")
after = {"observation": torch.randn(96, 4), "reward": rewards, "done": is_over, "terminated": is_over}
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(96), sampler=SamplerWithoutReplacement(), batch_size=8)
buffer.extend(TensorDict({"observation": torch.randn(96, 4), "action": torch.randint(2, (96,)), "next": after}, [96]))
actor = QValueActor(MLP(4, 2, num_cells=[16]), action_space="categorical")
objective = DQNLoss(actor, action_space="categorical", delay_value=True)
optimizer, target = torch.optim.Adam(objective.parameters()), SoftUpdate(objective, tau=0.1)
for _ in range(12):
    update(optimizer, objective(buffer.sample())["loss"])
    target.step()
finish(actor)
