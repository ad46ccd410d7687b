"""Guesses which sample each entry came from, in a batch whose samples are joined end to end, as graphs are."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.reload_samples import Fields, Path
from stepwatch.probe.runtime.torch_compat import is_nested


def owners_of_entries(batch: Batch, total: int, own: Tensor | None = None) -> Tensor | None:
    """The row of each of `total` entries: from a row vector, lengths or offsets beside the field `own`."""
    size = batch.size or 0
    vectors = [tensor.cpu() for tensor in _dense_fields(batch) if tensor.dim() == 1 and tensor is not own]
    for vector in [*vectors, *([own[:, 0].cpu()] if own is not None and own.dim() == 2 else [])]:
        whole = vector.long()
        if not len(whole) or not bool((whole == vector).all()) or int(whole.min()) < 0:
            continue
        ascending = bool((whole.diff() >= 0).all())
        if len(whole) == total and ascending and 0 < int(whole.max()) < size:
            return whole
        if len(whole) == size and int(whole.sum()) == total:
            return torch.repeat_interleave(whole)
        if len(whole) in (size, size + 1) and ascending and int(whole[0]) == 0 and size <= int(whole[-1]) <= total:
            return torch.bucketize(torch.arange(total, device="cpu"), whole, right=True) - 1
    return None


def owners_of_edges(batch: Batch, edges: Tensor) -> Tensor | None:
    """None unless the field looks like a list of edges, with a column for each."""
    if edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        return None
    nodes = next((found for n in _totals(batch) - {2} if (found := owners_of_entries(batch, n)) is not None), None)
    if nodes is None:
        return None
    # One end may be the bad index.
    start, end = edges.cpu().long()
    return nodes[torch.where((start >= 0) & (start < len(nodes)), start, end).clamp(0, len(nodes) - 1)]


def owners_when_joined(fields: Fields, owners: Fields) -> list[Tensor]:
    """For each list with a tensor for each sample, the owner of each entry of its `torch.cat`."""
    lists: defaultdict[Path, list[Tensor]] = defaultdict(list)
    for path, owner in owners.items():
        if not owner.dim() and path in fields and fields[path].dim():
            for depth in (depth for depth, key in enumerate(path) if isinstance(key, int)):
                lists[(*path[:depth], None, *path[depth + 1 :])].append(owner.expand(len(fields[path])))
    return [joined for joined in map(torch.cat, lists.values()) if len(joined.unique()) > 1]


def _totals(batch: Batch) -> set[int]:
    return {len(tensor) for tensor in _dense_fields(batch) if len(tensor) != batch.size}


def _dense_fields(batch: Batch) -> list[Tensor]:
    return [t for t in batch.tensors if t.layout is torch.strided and not (is_nested(t) or t.is_meta) and t.dim()]
