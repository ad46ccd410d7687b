"""A closer look at a check that did not pass: what exactly is bad in it."""

from __future__ import annotations

import math

from stepwatch.probe.capture.models import Model, Models
from stepwatch.probe.diagnosis.explain.nonfinite import Diagnosis, Symptom
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.known import KnownFaults
from stepwatch.probe.faults.weight_copy import WeightCopy
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.stats.transfers import has_nonfinite, is_spoilt
from stepwatch.rules.faults import nonfinite_forward, nonfinite_gradient, nonfinite_state
from stepwatch.text.explanation import listed, number


class Suspect:
    def __init__(self, check: Check, known: KnownFaults, *, closely: bool) -> None:
        """A norm of finite values can overflow to Inf, though never to NaN. Looking `closely` waits for the device."""
        self.check, self.bad_loss, self.bad_gradients = check, self.has_bad_loss(check), False
        self.weights: WeightCopy | None = None
        self.ruined = [buffer for buffer in self._doubtful_buffers() if self._is_newly_ruined(*buffer, known)]
        if check.gradients and (suspicious := check.gradients.suspicious()):
            certain = not closely or any(map(math.isnan, check.gradients.each().tolist()))
            gradients = (check.parameters[position].grad for position in suspicious)
            self.bad_gradients = certain or any(each is not None and has_nonfinite(each) for each in gradients)

    @staticmethod
    def has_bad_loss(check: Check) -> bool:
        return check.loss is not None and not check.loss.finite

    @property
    def ruined_names(self) -> list[str]:
        return [model.label(path) for model, path in self.ruined]

    def has_no_targets(self) -> bool:
        """Its loss is 0 / 0, and nothing else is wrong."""
        output = self.check.output
        is_only_the_loss = self.bad_loss and not (self.ruined or device.lost or (output and output.has_nan))
        return is_only_the_loss and any(not total.item() for total in self.check.step.target_weights)

    def has_spoilt_weights(self) -> bool:
        suspicious = self.check.gradients.suspicious() if self.check.gradients else []
        return any(has_nonfinite(self.check.parameters[position]) for position in suspicious)

    def was_applied_in_backward(self, models: Models) -> bool:
        """An optimizer that steps in a gradient's hook leaves no gradient to look at."""
        has_none_left = self.check.gradients is not None and not self.check.parameters
        return self.bad_loss and has_none_left and any(map(is_spoilt, models.trainable([])))

    def copy_weights(self, most_bytes: float) -> None:
        self.weights = WeightCopy(self.check.parameters, most_bytes)

    def note_ruined(self, known: KnownFaults) -> None:
        for model, path in self.ruined:
            known.add_ruined_buffer(model, path)

    def note_applied(self, known: KnownFaults) -> None:
        """An infinite weight can leave the next loss finite. No scan should then take it for news."""
        for position in self.check.gradients.suspicious() if self.check.gradients and self.bad_gradients else ():
            known.add_ruined(f"parameter {id(self.check.parameters[position])}", self.check.parameters[position])

    def undiagnosed(self) -> Diagnosis:
        symptom = self.symptom()
        return Diagnosis(Finding(symptom.rule, symptom.text, site=symptom.site))

    def symptom(self) -> Symptom:
        check = self.check
        if check.loss and self.bad_loss:
            return Symptom(nonfinite_forward.RULE, f"the loss is {number(float(check.loss.values[0]))}", check.site)
        if self.ruined and not check.output:
            return Symptom(nonfinite_state.RULE, f"{listed('buffer', self.ruined_names)} became NaN or Inf", check.site)
        if check.gradients:
            text = "the gradients are NaN or Inf, though the loss is finite"
            return Symptom(nonfinite_gradient.RULE, text, check.site)
        return Symptom(nonfinite_forward.RULE, "the model's output holds NaN", check.site)

    def _doubtful_buffers(self) -> list[tuple[Model, str]]:
        """In evaluation they are not measured, but a model that was left in training mode updates them there too."""
        norms = self.check.buffer_norms
        if norms and not norms.suspicious():
            return []
        buffers = [(model, path) for model in self.check.step.models_with_buffers() for path in model.buffers()]
        return [buffers[at] for at in norms.suspicious()] if norms and norms.count == len(buffers) else buffers

    def _is_newly_ruined(self, model: Model, path: str, known: KnownFaults) -> bool:
        if model.label(path) in known.ruined or model.began_nonfinite(path):
            return False
        before, now = self.check.step.saved_buffers(model).get(path), model.buffers().get(path)
        return before is not None and now is not None and has_nonfinite(now) and not has_nonfinite(before)
