"""Explains a failed allocation: the request, this batch against the usual, and what grew. Nothing is run again."""

from __future__ import annotations

import functools
import math
import re

import torch
from torch import Tensor

from stepwatch.probe.diagnosis.blame.overlong import overlong_rows
from stepwatch.probe.diagnosis.experiments import holders_of, owners_of_rows
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.baseline import Usual
from stepwatch.probe.stats.transfers import readable
from stepwatch.rules.faults import out_of_memory
from stepwatch.text.explanation import number, size_text

_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory")
_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) ?(bytes|[KMGTPE]iB)", re.I)
_FAR_OUTSIDE = 10
_NOTABLE_GROWTH_BYTES = 100e6


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)


def diagnose(scene: Scene, message: str) -> Finding:
    request = _REQUEST.search(message)
    size = float(request[1]) * 1024 ** ("bKMGTPE".index(request[2][0].replace("B", "b"))) if request else None
    finding = Finding(
        out_of_memory.RULE, f"a request for {size_text(size)} could not be met" if size else "memory ran out"
    )
    usual = scene.usual()
    _compare_batch(finding, scene, usual)
    _compare_memory(finding, usual)
    return finding


def _compare_batch(finding: Finding, scene: Scene, usual: Usual) -> None:
    batch = scene.step.batch
    if batch is None or not batch.tensors:
        return
    if not usual.batches:
        finding.evidence.append(f"this is the first batch; it takes {size_text(batch.nbytes)}")
        return
    finding.evidence.append(
        f"this batch takes {size_text(batch.nbytes)}; the usual is {size_text(usual.total_bytes / usual.batches)}"
    )
    for name, tensor in batch.fields.items():
        largest, span, values = usual.largest_shapes.get(name), usual.fields.get(name), readable(tensor)
        if values is None:
            continue
        if largest and tensor.numel() > math.prod(largest):
            finding.evidence.append(
                f"field {name} has shape {list(tensor.shape)}; the largest before was {list(largest)}"
            )
            finding.fix = "cap the size of a sample (truncate or crop it), or batch by size"
            if is_cpu(values) and values.dim() == len(largest) > 1 and values.size(1) > 2 * largest[1]:
                rows = overlong_rows(values, largest[1]) if len(values) == batch.size else []
                finding.batch, finding.field_name, finding.blame = batch, name, owners_of_rows(Field(batch, name), rows)
        elif span and is_cpu(values) and values.dtype != torch.bool and span.high > span.low:
            bound = _FAR_OUTSIDE * max(abs(span.low), abs(span.high))
            if (peak := float(values.abs().max())) > bound:
                finding.evidence.append(
                    f"field {name} reaches {number(peak)}; before, it stayed in {number(span.low)}..{number(span.high)}"
                )
                finding.fix = "if a size is computed from the data, bound it, or drop the sample with the outlier"
                finding.batch, finding.field_name = batch, name
                finding.blame = holders_of(Field(batch, name), functools.partial(_exceeds, bound))


def _exceeds(bound: float, values: Tensor) -> Tensor:
    return values.abs() > bound


def _compare_memory(finding: Finding, usual: Usual) -> None:
    if not usual.early_memory or not usual.latest_memory:
        return
    step, early = usual.early_memory
    pairs = {
        "GPU": (early.gpu_allocated, usual.latest_memory.gpu_allocated),
        "host": (early.host, usual.latest_memory.host),
    }
    for kind, (before, now) in pairs.items():
        if before and now and now - before > max(_NOTABLE_GROWTH_BYTES, 0.2 * before):
            finding.evidence.append(
                f"{kind} memory between steps grew from {size_text(before)} at step {step} to {size_text(now)}"
            )
            finding.fix = (
                "something is kept from every step; store loss.item() and output.detach().cpu(), not the tensors"
            )
            return
    finding.evidence.append(f"memory between steps has not grown much since step {step}")
