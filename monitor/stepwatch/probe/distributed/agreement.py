"""Has all ranks stop, or drop an update, together.

NaN gradients reach every rank through the script's own all-reduce, and only then do the ranks ask each other what to
do. A rank whose fault leaves the gradients finite spoils them on purpose.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import Model, parameters_of
from stepwatch.probe.distributed.kv_store import Board
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import Norms, Readings, readable
from stepwatch.text.explanation import say


class Agreement:
    def __init__(self, board: Board, readings: Readings) -> None:
        self._board, self._readings = board, readings
        self._presence_key: str | None = None
        self.is_unanimous = False
        """Every rank is watched under the same `on_fault`, which acts. Otherwise spoilt gradients would be applied."""
        self._has_counted = self._is_final = False
        self._evidence: list[Norms] = []
        self.is_open = False
        """A backward pass has run among ranks, and what becomes of its gradients is not settled."""
        self._is_sharded = self._has_asked = False
        self._round, self.has_ranks = 0, False
        self._shared: Norms | None = None
        self._is_wrapped = False

    def join(self, on_fault: str) -> None:
        if self._board.size == 1:
            self._presence_key = None
            self.is_unanimous = self._has_counted = self._is_final = False
        elif self._presence_key is None:
            self._presence_key = f"present/{on_fault}"
            self._board.add(self._presence_key, 1)

    def count_heads(self, on_fault: str) -> None:
        """Called as each training step begins. The first count has to serve until the first update."""
        self.join(on_fault)
        board, key = self._board, self._presence_key
        if key and not self._has_counted:
            self._has_counted = True
            self.is_unanimous = board.wait(lambda: board.add(key) >= board.size)

    def after_backward(
        self, gradients: Sequence[Tensor], norms: Norms, models: Iterable[Model], *, is_wrapped: bool
    ) -> None:
        """`models` are those whose graphs it went through. If wrapped in DDP, their gradients are averaged by now."""
        self.has_ranks = self._board.size > 1
        if not self.has_ranks:
            return
        self._is_wrapped = is_wrapped
        first = [model.parameters[0] for model in models if model.parameters]
        mesh = next((parameter.device_mesh for parameter in first if hasattr(parameter, "device_mesh")), None)
        self._evidence, self.is_open, self._is_sharded = [norms], True, mesh is not None
        if mesh is not None and self.is_unanimous and self._is_final:
            # A NaN may lie in one rank's shard alone. Every rank of the mesh has just run this same backward pass.
            shards = [shard for gradient in gradients if (shard := readable(gradient)) is not None]
            with torch.no_grad():
                total = torch.zeros(1, device=mesh.device_type)
                if shards:
                    total += torch.stack([n.float() for n in torch_compat.foreach_norm(shards)]).sum().to(total.device)
                for dimension in range(mesh.ndim):
                    dist.all_reduce(total, group=mesh.get_group(dimension))
            self._evidence = [self._readings.norms([total])]

    def before_update(self, optimizer: Optimizer) -> None:
        board = self._board
        if self._presence_key and self.is_open and not self._is_final:
            # The backward pass has brought the ranks together, so whoever is watched has joined. All take one verdict.
            self.is_unanimous, self._is_final = (
                board.decide("unanimous", board.add(self._presence_key) >= board.size),
                True,
            )
            if not self.is_unanimous:
                say("stepwatch: not every rank is watched with this on_fault, so each rank stops or skips by itself")
        if self.is_unanimous and self._evidence and not self._is_sharded:
            # A script that averages its gradients by hand does so after the backward pass.
            gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
            self._evidence.append(self._readings.norms_in_use(gradients))
        if self._evidence:
            # From before any clipping, where that is possible.
            self._shared = self._evidence[0 if self._is_wrapped else -1]

    def shared_norm(self) -> float:
        """Of the gradient of the coming update. It is the same on every rank."""
        return self._shared.total() if self._shared else 0.0

    def update_was_missed(self) -> None:
        """Until one is seen, it may be made where no hook runs, and spoilt gradients would be applied."""
        self.is_unanimous &= self._is_final

    def ask(self, *, wanted: bool, explained: bool, routine: bool) -> bool | None:
        """Whether any rank wants to act on these gradients. None if they are finite, so that no one is asking."""
        board, evidence, self._evidence, self.is_open = self._board, self._evidence, [], False
        if all(math.isfinite(norms.total()) for norms in evidence):
            self._has_asked = False
            return None
        if not self.is_unanimous and (routine or (explained and self._has_asked) or not board.all_are_watched()):
            return wanted
        # A rank that has missed a round catches up here.
        self._round, self._has_asked = max(self._round, int(board.get("given up") or 0)) + 1, True
        question = f"act/{self._round}"
        board.answer(question, wanted)

        def is_decided() -> bool:
            tally = board.tally(question)
            return tally.answers >= board.size or (tally.yes > 0 and not self.is_unanimous)

        if not board.wait(is_decided):
            board.put("given up", str(self._round).encode())
        return wanted or bool(board.tally(question).yes)


def spoil_gradients(root: Tensor, flags: Sequence[Tensor]) -> None:
    """Make the coming backward pass yield NaN if any flag is set, without waiting for the device to say."""
    is_set = torch.stack([flag.to(root.device, non_blocking=not torch_compat.is_cpu(root)) for flag in flags]).any()

    def spoil(gradient: Tensor) -> Tensor:
        handle.remove()
        return gradient.masked_fill(is_set, math.nan)

    handle = root.register_hook(spoil)
