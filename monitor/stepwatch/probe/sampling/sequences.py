"""Along which dimension a step's recurrent and attention layers run."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.rules.loop.facts import SequenceLayer, Sequences

LAYERS = (nn.RNNBase, nn.MultiheadAttention)


def layer_of(module: nn.Module, name: str, output: object) -> SequenceLayer | None:
    """None for a packed sequence, or one without a batch dimension."""
    first = output[0] if type(output) in (tuple, list) and output else None  # type: ignore[index]
    if not isinstance(first, Tensor) or is_nested(first) or first.dim() != 3:
        return None
    return SequenceLayer(
        name, type(module).__name__, sites.here(), bool(module.batch_first), (first.size(0), first.size(1))
    )


def sequences_of(layers: Sequence[SequenceLayer], batches: Sequence[Batch]) -> Sequences | None:
    """Only for as long as the audit of the pipeline knows how the loader is set up."""
    if not (layers and len(batches) == 1 and (source := batches[0].source) and source.setup):
        return None
    samples, shapes = len(batches[0].loader_indices() or ()), [tuple(shape) for shape in batches[0].shapes if shape]
    return Sequences(layers, samples, shapes, source.setup.facts.shuffles, batches[0].custom_collate is None)
