"""Has all ranks stop, or drop an update, together.

A healthy step costs no message. NaN gradients reach every rank through the script's own all-reduce, and only then
do the ranks ask each other what to do. A rank whose fault leaves the gradients finite spoils them on purpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.explanation import say
from stepwatch.probe import internals
from stepwatch.probe.models import parameters_of
from stepwatch.probe.ranks.board import Board
from stepwatch.probe.readings import Norms, Readings, readable

STEPS_TO_WAIT_FOR_LATECOMERS = 100
STEPS_BEFORE_THE_NOTICE = 10


class Agreement:
    def __init__(self, board: Board, readings: Readings) -> None:
        self._board, self._readings = board, readings
        self._roll: str | None = None
        self._looks = 0
        self.is_unanimous = False
        """Every rank is watched under the same `stop` or `skip`. Otherwise spoilt gradients would be applied."""
        self._evidence: list[Norms] = []
        self.is_open = False
        """A backward pass has run among ranks, and what becomes of its gradients is not settled."""
        self._is_sharded = False
        self._has_asked = False

    def join(self, on_fault: str) -> None:
        if self._board.size == 1:
            self._roll, self._looks, self.is_unanimous = None, 0, False
        elif self._roll is None and on_fault != "report":
            self._roll = f"present/{on_fault}"
            self._board.add(self._roll, 1)

    def count_heads(self, on_fault: str) -> None:
        """Called as each training step begins."""
        self.join(on_fault)
        board, roll = self._board, self._roll
        if roll is None or self.is_unanimous or self._looks >= STEPS_TO_WAIT_FOR_LATECOMERS:
            return
        self._looks += 1
        if self._looks == 1:
            board.wait(lambda: board.add(roll) >= board.size)
        self.is_unanimous = board.add(roll) >= board.size > 1
        if not self.is_unanimous and self._looks == STEPS_BEFORE_THE_NOTICE:
            say("stepwatch: not every rank is watched with this on_fault, so each rank stops or skips by itself")

    def after_backward(self, gradients: Sequence[Tensor], norms: Norms) -> None:
        if self._board.size == 1:
            return
        mesh = next(filter(None, (getattr(gradient, "device_mesh", None) for gradient in gradients[:1])), None)
        self._evidence, self.is_open, self._is_sharded = [norms], True, mesh is not None
        if mesh is not None and self.is_unanimous:
            # A NaN may lie in one rank's shard alone. Sharded ranks run backward in lockstep, so this one is safe.
            shards = [shard for gradient in gradients if (shard := readable(gradient)) is not None]
            with torch.no_grad():
                total = torch.zeros(1, device=mesh.device_type)
                if shards:
                    total += torch.stack([n.float() for n in internals.foreach_norm(shards)]).sum().to(total.device)
                for dimension in range(mesh.ndim):
                    dist.all_reduce(total, group=mesh.get_group(dimension))
            self._evidence = [self._readings.norms([total])]

    def before_update(self, optimizer: Optimizer) -> None:
        """A script that averages its gradients by hand does so after the backward pass."""
        if self.is_unanimous and self._evidence and not self._is_sharded:
            gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
            self._evidence.append(self._readings.norms_in_use(gradients))

    def ask(self, tick: int, *, wanted: bool, explained: bool, routine: bool) -> bool | None:
        """Whether any rank wants to act on these gradients. None if they are finite, so that no one is asking."""
        evidence, self._evidence, self.is_open = self._evidence, [], False
        if all(math.isfinite(norms.total()) for norms in evidence):
            self._has_asked = False
            return None
        if not self.is_unanimous and (routine or (explained and self._has_asked)):
            return wanted
        board, question, self._has_asked = self._board, f"act/{tick}", True
        board.answer(question, wanted)
        board.wait(lambda: (tally := board.tally(question)).yes or tally.answers >= board.size)
        return wanted or bool(board.tally(question).yes)


def spoil_gradients(root: Tensor, flags: Sequence[Tensor]) -> None:
    """Make the coming backward pass yield NaN if any flag is set, without waiting for the device to say."""
    is_set = torch.stack([flag.to(root.device, non_blocking=True) for flag in flags]).any()

    def spoil(gradient: Tensor) -> Tensor:
        handle.remove()
        return gradient.masked_fill(is_set, math.nan)

    handle = root.register_hook(spoil)
