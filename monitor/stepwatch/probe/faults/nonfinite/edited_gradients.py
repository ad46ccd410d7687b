"""NaN and Inf that the script itself writes into the gradients, between the backward pass and the update."""

from __future__ import annotations

from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import steps_plainly
from stepwatch.probe.stats.transfers import Norms, has_nonfinite
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_gradient
from stepwatch.text.explanation import listed

_FIX = (
    "a gradient can be exactly 0, so give any division by its norm a floor: grad / grad.norm().clamp_min(1e-12)\n"
    "to clip gradients, use nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
)


class EditedGradients:
    """Only a script that has been seen to edit its gradients pays for measuring them twice."""

    def __init__(self, context: FaultContext) -> None:
        self._context = context
        self._reached_after = -1
        """The latest step after whose backward pass the script has reached for a gradient."""
        self.lines: dict[Site, None] = {}
        """Those that write a tensor between that and the update."""

    @property
    def is_reading(self) -> bool:
        return self._reached_after >= 0

    def note_access(self) -> None:
        if (step := self._context.tracker.current) and step.backwards > step.backwards_updated:
            self._reached_after = step.number

    def note_write(self, site: Site | None) -> None:
        step = self._context.tracker.current
        if site and step and step.number == self._reached_after and step.backwards > step.backwards_updated:
            self.lines[site] = None

    def measure(self, optimizer: Optimizer, step: LiveStep) -> Norms | None:
        """A scaler's gradients overflow by design, and ranks must act alike on what each sees alone."""
        if step.loss_scale or self._context.policy.agreement.is_open or not steps_plainly(optimizer):
            return None
        return self._context.readings.norms([p.grad for p in parameters_of(optimizer) if p.grad is not None])

    def judge(self, norms: Norms, optimizer: Optimizer, step: LiveStep) -> None:
        """Once the step's own gradients have been judged."""
        context, policy = self._context, self._context.policy
        if not (norms.ready and norms.suspicious()) or context.known.cause or policy.is_acting:
            return
        spoilt = [p for p in parameters_of(optimizer) if p.grad is not None and has_nonfinite(p.grad)]
        if not spoilt or step.gradients is None or step.gradients.suspicious():
            return
        names = {id(tensor): name for name, tensor in context.models.named_state().items()}
        which = listed("parameter", [names.get(id(p), f"of shape {list(p.shape)}") for p in spoilt])
        summary = f"the gradients were finite after backward, and hold NaN or Inf at the update, in {which}"
        site = next(iter(self.lines)) if len(self.lines) == 1 else sites.here()
        finding = Finding(nonfinite_gradient.RULE, summary, _FIX, site=site)
        finding.evidence.append(f"between the two, the script writes tensors on {listed('line', [*self.lines])}")
        skipped = policy.skips and not policy.is_off(finding.rule.name)
        incident = context.reports.fault(Report(finding, step, context.state(step, step.tape), skipped=skipped))
        context.known.note(incident, lasts=not skipped)
        policy.apply(incident, step, finding, has_update=True)
