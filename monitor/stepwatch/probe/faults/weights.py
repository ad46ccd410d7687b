"""NaN and Inf that an update itself puts into the weights or the optimizer's state."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults import Court, take_arrived
from stepwatch.probe.faults.nonfinite import ValueJudge
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import Norms, has_nonfinite
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_state
from stepwatch.text.explanation import listed, number

# Adam squares its gradients, and float32 ends at about 1e19 squared.
EXTREME_GRADIENT_NORM = 1e15


@dataclass
class _Scan:
    step: LiveStep
    site: Site | None
    optimizer: Optimizer | None
    entries: list[tuple[Tensor, str | None, Tensor]]
    """The parameter, the name of a piece of its optimizer state or None, and the tensor that was measured."""
    norms: Norms
    gradients: Norms
    """Taken at once: on an accelerator the scan is read when the next step has replaced them."""
    ticket: int


class StateJudge:
    def __init__(self, court: Court, values: ValueJudge) -> None:
        self._court, self._values = court, values
        self.pending: list[_Scan] = []
        self._updated_at: weakref.WeakKeyDictionary[Optimizer, Site | None] = weakref.WeakKeyDictionary()

    def updated_at(self, parameter: Tensor) -> Site | None:
        """The line that last wrote a parameter."""
        owners = (
            site
            for optimizer, site in self._updated_at.items()
            if any(p is parameter for p in parameters_of(optimizer))
        )
        return next(owners, None) or self._court.workshop.recorder.writes.get(id(parameter))

    def after_update(self, optimizer: Optimizer, step: LiveStep) -> None:
        is_called_for = optimizer not in self._updated_at or bool(step.layers)
        for group in optimizer.param_groups:
            is_called_for |= bool(group["params"]) and group["params"][0].dtype is torch.float16
        is_called_for |= type(step.learning_rate) is float and not math.isfinite(step.learning_rate)
        if is_called_for or (step.gradients and not step.gradients.total() < EXTREME_GRADIENT_NORM):
            started = time.perf_counter()
            site = self._updated_at[optimizer] = sites.here()
            if not self._values.cause:
                self._scan(step, site, optimizer, parameters_of(optimizer))
            if step.layers:
                step.layers.seconds += time.perf_counter() - started

    def scan_everything(self, step: LiveStep) -> None:
        models = self._court.workshop.models
        for optimizer, site in self._updated_at.items():
            self._scan(step, site, optimizer, parameters_of(optimizer))
        self._scan(step, None, None, [*models.trainable(step.tape.loose_parameters())])

    def settle(self) -> None:
        for scan in take_arrived(self.pending, self._court.readings):
            if self._values.ruined:
                self._values.ruined.forget_mended()
            if suspicious := scan.norms.suspicious():
                self._judge(
                    scan, [entry for position in suspicious if has_nonfinite((entry := scan.entries[position])[2])]
                )

    def _scan(self, step: LiveStep, site: Site | None, optimizer: Optimizer | None, parameters: list[Tensor]) -> None:
        entries: list[tuple[Tensor, str | None, Tensor]] = []
        for parameter in (p for p in parameters if not torch.nn.parameter.is_lazy(p)):
            entries.append((parameter, None, parameter))
            state = optimizer.state.get(parameter, {}) if optimizer else {}
            entries += [
                (parameter, str(name), v)
                for name, v in state.items()
                if isinstance(v, Tensor) and v.shape == parameter.shape
            ]
        readings = self._court.readings
        norms = readings.norms([tensor for _, _, tensor in entries])
        gradients = readings.norms([p.grad for p in parameters if p.is_leaf and p.grad is not None])
        self.pending.append(_Scan(step, site, optimizer, entries, norms, gradients, readings.ticket))

    def _judge(self, scan: _Scan, bad: list[tuple[Tensor, str | None, Tensor]]) -> None:
        court, values = self._court, self._values
        known = {
            id(t): (m.label(path), m.began_nonfinite(path))
            for m in court.workshop.models
            for path, t in m.state().items()
        }
        names = {}
        for parameter, piece, tensor in bad:
            name, began_so = known.get(id(parameter), (f"a parameter of shape {list(parameter.shape)}", False))
            # A CRF's transitions hold -inf from the start.
            if piece or not began_so or bool(tensor.isnan().any()):
                names[f"{name} (its optimizer state {piece})" if piece else name] = tensor
        values.confirm_if_harmful()
        is_news = not values.ruined and not values.cause
        for name, tensor in names.items():
            values.ruined.add(name, tensor)
        if not names or not is_news:
            return
        finding = Finding(nonfinite_state.RULE, f"NaN or Inf in {listed('tensor', [*names])}", weights="as-found")
        finding.site = scan.site or self.updated_at(bad[0][0])
        _explain_update(finding, scan, bad[0][0])
        incident = court.explained_elsewhere(finding, scan.step, has_bad_loss=False)
        values.cause = values.latest = incident or court.reports.fault(
            Report(finding, scan.step, court.state(scan.step, scan.step.tape))
        )
        court.policy.apply(values.cause, scan.step, has_update=False)


def _explain_update(finding: Finding, scan: _Scan, parameter: Tensor) -> None:
    finding.op = f"{type(scan.optimizer).__name__}.step" if scan.optimizer else None
    # The norm of large finite gradients overflows too, and did so after the backward pass as well.
    were_huge = scan.step.gradients and not scan.step.loss_scale and math.isinf(scan.step.gradients.total())
    if scan.gradients.suspicious() and not were_huge:
        if scan.step.loss_scale:
            finding.evidence.append("no sample is to blame: scaled gradients overflowed, and were applied all the same")
            finding.fix = "update through the scaler: scaler.step(optimizer); scaler.update()"
            return
        finding.evidence.append("no sample is to blame: the gradients were finite after backward, and are not now")
        finding.fix = "look at what changes the gradients before the update, such as a division by their norm"
        return
    finding.evidence.append("no sample is to blame: the loss and the gradients were finite, so the update did it")
    rate, epsilon = scan.step.learning_rate, scan.optimizer.param_groups[0].get("eps") if scan.optimizer else None
    if isinstance(rate, float) and not math.isfinite(rate):
        finding.evidence.append(f"the learning rate is {number(rate)}")
        finding.fix = "check the schedule, above all past its last step"
    elif scan.step.gradients and scan.step.gradients.total() > EXTREME_GRADIENT_NORM:
        finding.evidence.append("the gradients were so large that their squares overflow")
        finding.fix = "look for an outlier in this batch, and clip the gradients: nn.utils.clip_grad_norm_"
    elif parameter.dtype == torch.float16 and isinstance(epsilon, float) and epsilon < 1e-6:
        finding.evidence.append(
            f"the weights are float16, in which eps={epsilon:g} and small squared gradients round to 0"
        )
        finding.fix = "keep the weights in float32 and use torch.autocast, or pass eps=1e-4 to the optimizer"
