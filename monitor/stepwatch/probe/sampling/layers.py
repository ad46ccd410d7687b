"""Per-layer statistics."""

from __future__ import annotations

import math
import time

from torch import Tensor, nn

from stepwatch.probe.capture.models import Models
from stepwatch.probe.runtime import torch_compat, trees
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.sampling import sequences
from stepwatch.probe.stats.tensors import Measure, measure, work_out_together
from stepwatch.probe.stats.transfers import Norms, Readings
from stepwatch.rules.loop.facts import SequenceLayer
from stepwatch.schema.records import Layer

MOST_SEQUENCE_LAYERS = 64


class LayerSample:
    def __init__(self, models: Models, readings: Readings) -> None:
        self._models, self._readings = models, readings
        self._activations: dict[str, Measure] = {}
        self._owners: list[str] = []
        self._norms: tuple[Norms, Norms] | None = None
        self.sequence_layers: list[SequenceLayer] = []
        self.seconds = 0.0

    def module_called(self, module: nn.Module) -> None:
        pass

    def module_returned(self, module: nn.Module, output: object) -> None:
        if isinstance(module, sequences.LAYERS) and len(self.sequence_layers) < MOST_SEQUENCE_LAYERS:
            with contained("looking at a layer"):
                self.sequence_layers += filter(None, [sequences.layer_of(module, self._models.name_of(module), output)])
        if not torch_compat.children_of(module):
            self._note_output(module, output)

    def _note_output(self, module: nn.Module, output: object) -> None:
        started = time.perf_counter()
        with contained("measuring a layer"):
            tensor = next((tensor for tensor in trees.tensors_in(output) if tensor.is_floating_point()), None)
            if tensor is not None and self._models.owner(module) and not torch_compat.is_tracing():
                name = self._models.name_of(module)
                if name not in self._activations and (taken := measure(tensor, self._readings)):
                    self._activations[name] = taken
        self.seconds += time.perf_counter() - started

    def note_parameters(self) -> None:
        started = time.perf_counter()
        weights: list[Tensor] = []
        gradients: list[Tensor] = []
        self._owners = []
        self._models.refresh_those_in_use()
        for model in self._models.in_use():
            for path, tensor in model.state().items():
                if isinstance(tensor, nn.Parameter) and tensor.grad is not None:
                    self._owners.append(model.label(path.rpartition(".")[0]))
                    weights.append(tensor)
                    gradients.append(tensor.grad)
        self._norms = self._readings.norms(weights), self._readings.norms(gradients)
        self.seconds += time.perf_counter() - started

    def charge(self, seconds: float) -> None:
        """For other work that is done whenever the layers are sampled."""
        self.seconds += seconds

    def layers(self, loss_scale: float) -> dict[str, Layer]:
        work_out_together(self._activations.values())
        layers = {name: Layer(taken.stats()) for name, taken in self._activations.items()}
        if self._norms and self._norms[0].ready:
            for name, weight, gradient in zip(
                self._owners, *(norms.each().tolist() for norms in self._norms), strict=True
            ):
                layer = layers.setdefault(name, Layer())
                layer.weight_norm = math.hypot(layer.weight_norm or 0, weight)
                layer.gradient_norm = math.hypot(layer.gradient_norm or 0, gradient / loss_scale)
        return layers
