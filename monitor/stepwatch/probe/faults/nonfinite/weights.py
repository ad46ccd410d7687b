"""NaN and Inf that an update itself puts into the weights or the optimizer's state."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.explain import large_gradients
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.nonfinite.detector import NonfiniteDetector
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import Norms, has_nonfinite
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_state
from stepwatch.text.explanation import listed, number

# Adam squares its gradients, and float32 ends at about 1e19 squared.
EXTREME_GRADIENT_NORM = 1e15
MOST_WRITES = 100_000


class _Load(NamedTuple):
    tick: int
    site: Site | None
    parameters: set[int]


@dataclass
class _Scan:
    step: LiveStep
    site: Site | None
    optimizer: Optimizer | None
    entries: list[tuple[Tensor, str | None, Tensor]]
    """The parameter, the name of a piece of its optimizer state or None, and the tensor that was measured."""
    norms: Norms
    gradients: Norms
    rates: list[float]
    """Both are taken at once: on an accelerator the scan is read when the next step has replaced them."""
    ticket: int
    load: _Load | None
    """Since the last backward pass."""


class WeightScanner:
    def __init__(self, context: FaultContext, nonfinite: NonfiniteDetector) -> None:
        self._context, self._known, self._nonfinite = context, context.known, nonfinite
        self.pending: list[_Scan] = []
        self._updates: dict[int, tuple[weakref.ref[Optimizer], Site | None]] = {}
        self._writes: dict[int, Site | None] = {}
        self._load: _Load | None = None

    def note_load(self, module: nn.Module) -> None:
        self._load = _Load(self._context.models.tick, sites.here(), {*map(id, nn.Module.parameters(module))})

    def note_write(self, parameter: Tensor, site: Site | None) -> None:
        """By loose code, such as a hand-written update."""
        if len(self._writes) > MOST_WRITES:
            self._writes.clear()
        self._writes[id(parameter)] = site

    def updated_at(self, parameter: Tensor) -> Site | None:
        """The line that last wrote a parameter."""
        owners = (
            site for optimizer, site in self._optimizers() if any(p is parameter for p in parameters_of(optimizer))
        )
        return next(owners, None) or self._writes.get(id(parameter))

    def after_update(self, optimizer: Optimizer, step: LiveStep) -> bool:
        """Whether it has begun a scan. It does so now and then, and wherever an update is likely to overflow."""
        seen, layers = self._updates.get(id(optimizer)), step.sample.layers if step.sample else None
        is_called_for = seen is None or seen[0]() is not optimizer or layers is not None
        for group in optimizer.param_groups:
            is_called_for |= bool(group["params"]) and group["params"][0].dtype is torch.float16
            rate = group.get("lr")
            is_called_for |= not math.isfinite(rate if type(rate) is float else _on_the_host(rate))
        norms = step.gradients
        if not is_called_for and (norms is None or (norms.known_total or norms.total()) < EXTREME_GRADIENT_NORM):
            return False
        started, site = time.perf_counter(), sites.here()
        self._updates = {key: update for key, update in self._updates.items() if update[0]()}
        self._updates[id(optimizer)] = weakref.ref(optimizer), site
        if not self._known.cause:
            self._scan(step, site, optimizer, parameters_of(optimizer), None)
        if layers:
            layers.charge(time.perf_counter() - started)
        return True

    def scan_everything(self, step: LiveStep) -> None:
        load = self._load if self._load and self._load.tick == self._context.models.tick else None
        for optimizer, site in self._optimizers():
            self._scan(step, site, optimizer, parameters_of(optimizer), load)
        self._scan(step, None, None, [*self._context.models.trainable(step.tape.loose_parameters())], load)

    def settle(self) -> None:
        while self.pending and self.pending[0].ticket <= self._context.readings.arrived:
            scan = self.pending.pop(0)
            self._known.forget_mended()
            if suspicious := scan.norms.suspicious():
                self._judge(scan, [entry for at in suspicious if has_nonfinite((entry := scan.entries[at])[2])])

    def _optimizers(self) -> list[tuple[Optimizer, Site | None]]:
        return [(optimizer, site) for reference, site in self._updates.values() if (optimizer := reference())]

    def _scan(
        self,
        step: LiveStep,
        site: Site | None,
        optimizer: Optimizer | None,
        parameters: list[Tensor],
        load: _Load | None,
    ) -> None:
        entries: list[tuple[Tensor, str | None, Tensor]] = []
        for parameter in (p for p in parameters if not torch.nn.parameter.is_lazy(p)):
            entries.append((parameter, None, parameter))
            state = optimizer.state.get(parameter, {}) if optimizer else {}
            entries += [
                (parameter, str(name), v)
                for name, v in state.items()
                if isinstance(v, Tensor) and v.shape == parameter.shape
            ]
        readings = self._context.readings
        norms = readings.norms([tensor for _, _, tensor in entries])
        gradients = readings.norms([p.grad for p in parameters if p.is_leaf and p.grad is not None])
        rates = [_on_the_host(group.get("lr")) for group in optimizer.param_groups] if optimizer else []
        self.pending.append(_Scan(step, site, optimizer, entries, norms, gradients, rates, readings.ticket, load))

    def _judge(self, scan: _Scan, bad: list[tuple[Tensor, str | None, Tensor]]) -> None:
        context = self._context
        known = {
            id(t): (m.label(path), m.began_nonfinite(path)) for m in context.models for path, t in m.state().items()
        }
        names = {}
        for parameter, piece, tensor in bad:
            name, began_so = known.get(id(parameter), (f"a parameter of shape {list(parameter.shape)}", False))
            # A CRF's transitions hold -inf from the start.
            if piece or not began_so or bool(tensor.isnan().any()):
                names[f"{name} (its optimizer state {piece})" if piece else name] = tensor
        self._nonfinite.confirm_if_harmful()
        is_news = not self._known.ruined and not self._known.cause
        for name, tensor in names.items():
            self._known.add_ruined(name, tensor)
        if not names or not is_news:
            return
        finding = Finding(nonfinite_state.RULE, f"NaN or Inf in {listed('tensor', [*names])}", weights="as-found")
        finding.site = scan.site or self.updated_at(bad[0][0])
        if scan.load and all(id(tensor) in scan.load.parameters for tensor in names.values()):
            finding.site, finding.can_be_replayed = scan.load.site, False
            finding.evidence.append("this line has loaded those weights after the last backward pass")
            finding.fix = "look at what is loaded here: a damaged checkpoint, or an average that divides by 0"
        else:
            _explain_update(finding, scan, bad[0][0])
            if _squares_overflow(scan, bad[0][0]):
                with contained("diagnosing an update"):
                    large_gradients.explain(finding, context.scene(scan.step, scan.step.tape), bad[0][2].dtype)
        incident = context.explained_elsewhere(finding, scan.step, has_bad_loss=False)
        step = scan.step
        if context.policy.recovers and any(batch.had_a_fault for batch in step.batches):
            incident = incident or self._known.latest
        incident = incident or context.reports.fault(Report(finding, step, context.state(step, step.tape)))
        self._known.note(incident, lasts=True)
        context.policy.apply(incident, step, finding, has_update=False)


def _on_the_host(rate: object) -> float:
    """0 where it is not a number, or where reading it would wait for a device."""
    if type(rate) is Tensor and rate.device.type == "cpu" and rate.numel() == 1:
        return float(rate.item())
    return float(rate) if isinstance(rate, Real) else 0


def _squares_overflow(scan: _Scan, parameter: Tensor) -> bool:
    limit = min(EXTREME_GRADIENT_NORM, large_gradients.largest_safe(parameter.dtype))
    return scan.step.gradients is not None and not scan.step.loss_scale and scan.step.gradients.total() > limit


def _explain_update(finding: Finding, scan: _Scan, parameter: Tensor) -> None:
    if not parameter.requires_grad and parameter.grad is None:
        finding.evidence.append("that weight is frozen and has no gradient, so the optimizer did not write it")
        finding.fix = "look at the code that does, such as a running average, and test its input with isfinite()"
        return
    finding.op = f"{type(scan.optimizer).__name__}.step" if scan.optimizer else None
    # The norm of large finite gradients overflows too, and did so after the backward pass as well.
    were_huge = scan.step.gradients and not scan.step.loss_scale and math.isinf(scan.step.gradients.total())
    if scan.gradients.suspicious() and not were_huge:
        if scan.step.loss_scale:
            finding.evidence.append("scaled gradients overflowed, and were applied all the same")
            finding.fix = "update through the scaler: scaler.step(optimizer); scaler.update()"
            return
        finding.evidence.append("the gradients were finite after backward, and are not now")
        finding.fix = "look at what changes the gradients before the update, such as a division by their norm"
        return
    if not all(loss.finite for loss in scan.step.losses):
        finding.evidence.append("this step's loss was not finite")
        finding.fix = (
            "where your own code writes the weights, as SAM or ActNorm does, first test the values with isfinite()"
        )
        return
    finding.evidence.append("the loss and the gradients were finite, so the update did it")
    epsilon = scan.optimizer.param_groups[0].get("eps") if scan.optimizer else None
    if rates := [rate for rate in scan.rates if not math.isfinite(rate)]:
        finding.evidence.append(f"no sample is to blame: the learning rate is {number(rates[0])}")
        finding.fix = "check the schedule, above all past its last step"
    elif _squares_overflow(scan, parameter):
        finding.evidence.append("the gradients were so large that their squares overflow")
        finding.fix = "look for an outlier in this batch, and clip the gradients: nn.utils.clip_grad_norm_"
    elif parameter.dtype == torch.float16 and isinstance(epsilon, float) and epsilon < 1e-6:
        finding.evidence.append(
            f"the weights are float16, in which eps={epsilon:g} and small squared gradients round to 0"
        )
        finding.fix = "keep the weights in float32 and use torch.autocast, or pass eps=1e-4 to the optimizer"
