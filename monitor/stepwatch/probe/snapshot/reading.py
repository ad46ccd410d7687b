"""A snapshot, loaded onto the CPU."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import BATCH_FILE, CONTEXT_FILE, STATE_FILE
from stepwatch.home.snapshots import read_manifest
from stepwatch.probe.capture.models import named_tensors, unwrapped
from stepwatch.probe.runtime import randomness, trees
from stepwatch.probe.snapshot import nodes
from stepwatch.probe.snapshot.archive import unpack


class Contents:
    """Everything in a snapshot's folder, read when it is first needed."""

    def __init__(self, folder: Path, *, mends: bool = False) -> None:
        """With `mends`, what an update has ruined is not restored, so that the update can do its harm again."""
        self.folder, self.manifest = folder, read_manifest(folder)
        self._mends = mends and self.manifest.weights == "as-found"

    @functools.cached_property
    def batches(self) -> dict[str, Tensor]:
        return self._load(CONTEXT_FILE) | self._load(BATCH_FILE)

    @functools.cached_property
    def state(self) -> dict[str, Tensor]:
        if self.manifest.weights == "left-out":
            raise StepwatchError("this snapshot holds no weights; `stepwatch show` says why")
        return self._load(STATE_FILE)

    def restore_model(self, module: nn.Module, taken: set[int]) -> bool:
        """Load the first saved model that fits and whose position is not in `taken`."""
        module = unwrapped(module)
        ours, saved_models, state = named_tensors(module), self.manifest.models, self.state
        fitting = [
            position
            for position, saved in enumerate(saved_models)
            if position not in taken and set(saved.keys) == set(ours)
            if all(_fits(tensor, state.get(f"models.{position}.{path}")) for path, tensor in ours.items())
        ]
        if not fitting:
            return False
        position = min(fitting, key=lambda position: saved_models[position].type != type(module).__name__)
        taken.add(position)
        for path, tensor in ours.items():
            if (saved := state.get(f"models.{position}.{path}")) is not None:
                self.restore_tensor(tensor, saved)
        for path in ours.keys() & saved_models[position].unfrozen:
            ours[path].requires_grad_()
        members = dict(module.named_modules())
        for path, attributes in saved_models[position].attributes.items():
            if path in members:
                # Only numbers that the module already has: a snapshot must not be able to replace a method.
                known = vars(members[path])
                known.update((name, v) for name, v in attributes.items() if type(known.get(name)) in (bool, int, float))
        return True

    def restore_tensor(self, tensor: Tensor, saved: Tensor) -> None:
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(saved.shape)
        with torch.no_grad():
            tensor.copy_(torch.where(saved.isfinite(), saved, tensor.to(saved)) if self._mends else saved)

    def restore_optimizer(self, optimizer: Optimizer, taken: set[int]) -> bool:
        state = self.state
        for position, node in enumerate(self.manifest.optimizers):
            saved = nodes.decode(node, state)
            if position not in taken and _optimizer_fits(optimizer, saved):
                for tensor in trees.tensors_in(saved["state"]) if self._mends else ():
                    tensor.nan_to_num_(0, 0, 0)
                optimizer.load_state_dict(saved)
                taken.add(position)
                return True
        return False

    def restore_random_state(self) -> None:
        if self.manifest.random:
            randomness.restore(nodes.decode(self.manifest.random, self.batches))

    @contextlib.contextmanager
    def explaining_damage(self) -> Iterator[None]:
        """A manifest can be well formed and yet describe what its tensors are not, which torch finds in many ways."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            raise StepwatchError(f"the snapshot in {self.folder} is damaged or does not fit ({cause})") from error

    def _load(self, name: str) -> dict[str, Tensor]:
        try:
            # Not safetensors.torch, whose own import of torch may be what has started the probe.
            with safe_open(self.folder / name, "pt") as file:
                return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise StepwatchError(f"cannot read {self.folder / name}: {error}") from None


class Snapshot:
    """The state of a run at the step where it broke. `stepwatch.load_snapshot` makes one."""

    def __init__(self, folder: Path) -> None:
        self._contents = Contents(folder)

    @classmethod
    def from_zip(cls, file: Path) -> Snapshot:
        """Its files lie in a temporary folder for as long as the snapshot lives."""
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepwatch-")))
            unpack(file, folder)
            snapshot = cls(folder)
            weakref.finalize(snapshot, cleanup.pop_all().close)
        return snapshot

    def __repr__(self) -> str:
        incident = self._contents.manifest.incident
        return f"<Snapshot {incident.id}: {incident.rule} at step {incident.step}>"

    @property
    def batch(self) -> Any:
        """The batch as the loader gave it. A dataclass or another class of yours comes back as a namespace."""
        content = self._contents.manifest.batch.content
        if content is None:
            raise StepwatchError("this snapshot holds no batch content; use .indices to load the samples yourself")
        with self._contents.explaining_damage():
            return nodes.decode(content, self._contents.batches)

    @property
    def indices(self) -> list[int] | None:
        """The dataset index of each row of the batch, where the loader has indices."""
        return self._contents.manifest.batch.indices

    @property
    def rows(self) -> list[int]:
        """The guilty rows of the batch."""
        return self._contents.manifest.incident.rows

    @property
    def earlier_batches(self) -> list[Any]:
        """The few batches before it, oldest first."""
        contents = self._contents
        with contents.explaining_damage():
            return [nodes.decode(b.content, contents.batches) for b in contents.manifest.earlier if b.content]

    def restore(self, model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] = ()) -> None:
        """Load the weights, buffers, optimizer state and random state. Give several in the order of their first use."""
        with self._contents.explaining_damage():
            self._restore(model, optimizer)

    def _restore(self, model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer]) -> None:
        models_taken: set[int] = set()
        optimizers_taken: set[int] = set()
        for module in [model] if isinstance(model, nn.Module) else model:
            if not self._contents.restore_model(module, models_taken):
                saved = ", ".join(saved.name for saved in self._contents.manifest.models) or "none"
                raise StepwatchError(
                    f"no saved model has the names and shapes of this {type(module).__name__} (saved: {saved})"
                )
        for each in [optimizer] if isinstance(optimizer, Optimizer) else optimizer:
            # An optimizer that had not been used yet has no state to restore.
            if self._contents.manifest.optimizers and not self._contents.restore_optimizer(each, optimizers_taken):
                raise StepwatchError(
                    f"no saved optimizer has the settings and parameters of this {type(each).__name__}"
                )
        self._contents.restore_random_state()


def _fits(tensor: Tensor, saved: Tensor | None) -> bool:
    return saved is None or nn.parameter.is_lazy(tensor) or saved.shape == tensor.shape


def _optimizer_fits(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    groups = saved["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        return False
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    moments = [(parameters[key], value) for key, values in saved["state"].items() for value in values.values()]
    comparable = [(p, value) for p, value in moments if isinstance(value, Tensor) and value.dim() == p.dim() > 1]
    return set(optimizer.defaults) <= set(groups[0]) and all(value.shape == p.shape for p, value in comparable)
