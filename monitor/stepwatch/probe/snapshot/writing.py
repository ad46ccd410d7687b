"""Writes a snapshot in two atomic stages: the batch, which is quick, and then the weights."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.home.paths import BATCH_FILE, CONTEXT_FILE, MANIFEST_FILE, STATE_FILE, write_private
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.capture.models import Models
from stepwatch.probe.runtime import trees
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.runtime.torch_compat import is_cpu, is_wrapper
from stepwatch.probe.snapshot import nodes
from stepwatch.probe.snapshot.tensor_file import is_storable, write_tensors
from stepwatch.probe.stats.transfers import is_spoilt
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Manifest, Node, OtherInput, SavedBatch, SavedModel, Weights, to_json
from stepwatch.text.explanation import size_text
from stepwatch.text.redaction import mask_source

SHARE_OF_FREE_DISK = 0.1
CHECKPOINTS_SPARED = 2
_TRIFLE_BYTES = 2**20


@dataclass
class State:
    """Weights, buffers and optimizer state. It refers to the live tensors, and copies none."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    models: list[SavedModel] = field(default_factory=list)
    loose_parameters: int = 0
    optimizers: list[Node] = field(default_factory=list)
    left_out: str | None = None
    optimizers_left_out: str | None = None
    """Why only the weights are kept."""
    nbytes: int = 0
    other_inputs: Callable[[], list[tuple[str, Tensor]]] = list
    """Asked for only if a snapshot is written, since it may run a part of the step again."""

    @classmethod
    def of(
        cls, models: Models, step: LiveStep, loose: Sequence[Tensor], optimizers: Sequence[Optimizer], most_bytes: float
    ) -> State:
        state = cls(loose_parameters=len(loose))
        for position, model in enumerate(models):
            tensors = model.state() | step.saved_buffers(model)
            state.tensors |= {f"models.{position}.{path}": tensor for path, tensor in tensors.items()}
            saved = SavedModel(name=model.name, type=type(model.module()).__name__, keys=list(tensors))
            saved.aliases, saved.transient = model.state_dict_layout()
            saved.attributes = model.changed_attributes()
            # A GAN freezes and unfreezes its models within each step.
            saved.unfrozen = model.unfrozen() if step.number > 1 and len(models.optimizers_in_use()) <= 1 else []
            state.models.append(saved)
        state.tensors |= {f"loose.{position}": tensor for position, tensor in enumerate(loose)}
        state.nbytes = bytes_in(state.tensors)
        if reason := _why_left_out(state.tensors, most_bytes):
            return cls(left_out=reason, nbytes=state.nbytes)
        whole = dict(state.tensors)
        # The base class's method: a sharded optimizer's own may wait for other ranks.
        kept = [set_apart(Optimizer.state_dict(each), f"optimizers.{n}", whole) for n, each in enumerate(optimizers)]
        if reason := _why_left_out(whole, most_bytes):
            state.optimizers_left_out = reason
        else:
            state.tensors, state.optimizers, state.nbytes = whole, kept, bytes_in(whole)
        return state

    @property
    def has_spoilt_parameters(self) -> bool:
        """A buffer, or a parameter that is not trained, may hold NaN or Inf on purpose."""
        return any(tensor.requires_grad and is_spoilt(tensor) for tensor in self.tensors.values())

    @classmethod
    def for_a_warning(cls) -> State:
        """Saving the weights would hold up a run that may well be healthy."""
        return cls(left_out="a warning's snapshot holds only the batch")


def _why_left_out(tensors: dict[str, Tensor], most_bytes: float) -> str | None:
    if (size := bytes_in(tensors)) > most_bytes:
        return f"a total of {size_text(size)} exceeds max_weights_mb ({size_text(most_bytes)})"
    if device.lost and not all(map(is_cpu, tensors.values())):
        return "the device can no longer be read"
    return "the tensors are sharded or quantised" if any(map(is_wrapper, tensors.values())) else None


def set_apart(value: object, prefix: str, tensors: dict[str, Tensor]) -> Node:
    skeleton, found = trees.split(value, arrays=True)
    keys = [f"{prefix}.{position}" for position in range(len(found))]
    tensors.update(zip(keys, found, strict=True))
    return nodes.encode(skeleton, keys)


def saved_batch(batch: Batch, prefix: str, tensors: dict[str, Tensor], *, with_content: bool) -> SavedBatch:
    content, place = None, batch.saved_place()
    if with_content and batch.skeleton is not None and len(batch.kept) == len(batch.names):
        fields = {prefix + name: tensor for name, tensor in batch.fields.items()}
        tensors.update(_storable(fields))
        content = nodes.encode(batch.skeleton, [key if key in tensors else None for key in fields])
    return SavedBatch(
        content=content,
        indices=batch.indices(),
        loader_indices=batch.loader_indices(),
        size=batch.size,
        fetched_at=place and replace(place, source=mask_source(place.source, None)),
        modified=batch.modified,
    )


def saved_inputs(find: Callable[[], list[tuple[str, Tensor]]], tensors: dict[str, Tensor]) -> list[OtherInput]:
    saved: list[OtherInput] = []
    with contained("finding the step's targets"):
        for function, tensor in find():
            if is_storable(tensor):
                saved.append(OtherInput(f"inputs.{len(saved)}", function))
                tensors[saved[-1].key] = tensor
    return saved


def write_batches(folder: Path, manifest: Manifest, batch: dict[str, Tensor], context: dict[str, Tensor]) -> None:
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        partial.mkdir(mode=0o700)
        write_tensors(partial / BATCH_FILE, batch)
        write_tensors(partial / CONTEXT_FILE, _storable(context))
        write_manifest(partial, manifest)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_state(folder: Path, manifest: Manifest, state: State, weights: Weights) -> None:
    partial = folder / f".{STATE_FILE}.partial"
    try:
        write_tensors(partial, _storable(state.tensors))
        partial.replace(folder / STATE_FILE)
    finally:
        partial.unlink(missing_ok=True)
    manifest.weights, manifest.models, manifest.optimizers = weights, state.models, state.optimizers
    manifest.loose_parameters = state.loose_parameters
    write_manifest(folder, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_private(folder / MANIFEST_FILE, to_json(manifest))


def room_in(folder: Path, state: State) -> float:
    """How many bytes a snapshot may take. The script's own next checkpoint may go to the same disk."""
    free = shutil.disk_usage(folder).free
    return min(free * SHARE_OF_FREE_DISK, max(free - CHECKPOINTS_SPARED * state.nbytes, _TRIFLE_BYTES))


def bytes_in(tensors: Mapping[str, Tensor]) -> int:
    return sum(size_of(tensor) for tensor in tensors.values() if not tensor.is_meta)


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if is_storable(tensor)}
