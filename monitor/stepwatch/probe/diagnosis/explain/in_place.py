"""Explains "modified by an inplace operation": which tensor, and the line that wrote it."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.isolation import key_of, written_arguments
from stepwatch.probe.diagnosis.tracing.rerun import Goal, Observed, Rerun, graph_leaves
from stepwatch.probe.diagnosis.tracing.tracer import Place, op_name
from stepwatch.probe.runtime import torch_compat, trees
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.sampling.autograd_graph import graph_nodes
from stepwatch.rules.faults import inplace_modification

PHRASE = "modified by an inplace operation"
_SHAPE_AND_VERSION = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\].*?is at version (\d+)", re.S)
_ASSIGNMENTS = ("copy", "index_put", "fill", "masked_fill")
_OUT_OF_PLACE = {"add": "x = x + y", "sub": "x = x - y", "mul": "x = x * y", "div": "x = x / y"}
_CARRIED_OVER = """detach what you carry from step to step, as in hidden = hidden.detach(), and drop retain_graph=True
if you collect losses or log-probabilities in a list, empty it after each update"""


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    made: Place | None
    name: str | None


class _WriteLog(Observed):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.saved: list[_Saved] = []
        self.writes: dict[int | None, Place] = {}
        self._makers: dict[int | None, Place] = {}
        self._names: dict[int | None, str] = {}

    def began(self) -> None:
        self._names = {key_of(tensor): name for name, tensor in self.models.named_state().items()}

    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        place = Place(op_name(op), self.site, self.module)
        written = [args[position] for position, _ in written_arguments(op) if position < len(args)]
        self.writes.update((key_of(tensor), place) for tensor in written if isinstance(tensor, Tensor))
        result = super().run(op, args, kwargs)
        given = {*map(key_of, trees.tensors_in(args))}
        self._makers.update((key, place) for key in map(key_of, trees.tensors_in(result)) if key not in given)
        return result

    def pack(self, tensor: Tensor) -> Tensor:
        with torch_compat.without_dispatch_modes():
            kept, key = tensor.detach(), key_of(tensor)
        self.saved.append(_Saved(kept, torch_compat.version(kept), self._makers.get(key), self._names.get(key)))
        return kept

    def changed(self, shape: list[int]) -> _Saved | None:
        """Backward meets the last one first."""
        alike = (saved for saved in reversed(self.saved) if list(saved.tensor.shape) == shape)
        return next((saved for saved in alike if torch_compat.version(saved.tensor) != saved.version), None)


def _stale_leaves(roots: list[Tensor]) -> list[Tensor]:
    """The weights that a node of the graph has saved and can no longer use. Every weight, where that cannot be told."""
    found = []
    for node in graph_nodes(roots):
        if any(PHRASE in error for error in torch_compat.errors_of_unpacking(node)):
            for source, _ in node.next_functions:
                # A view of the weight, such as its transpose.
                while source is not None and len(source.next_functions) == 1:
                    source = source.next_functions[0][0]
                found += [source.variable] if hasattr(source, "variable") else []
    return found or graph_leaves(roots)


class FailedGraph(NamedTuple):
    """What is kept of the graph whose backward pass has failed."""

    stale_leaves: Sequence[Tensor] = ()
    node_numbers: Sequence[int] = ()
    """The nodes of the leaves have none."""

    @classmethod
    def of(cls, roots: list[Tensor]) -> FailedGraph:
        numbers = (torch_compat.node_number(node) for node in graph_nodes(roots) if not hasattr(node, "variable"))
        return cls(_stale_leaves(roots), [number for number in numbers if number >= 0])

    def reaches_an_earlier_step(self, tape: Tape) -> bool:
        """Also through a state that a module keeps in an attribute, which no call's arguments show."""
        calls = tape.all_calls()
        starts = [call.first_node for call in calls]
        places = {bisect.bisect_right(starts, number) - 1 for number in self.node_numbers} if calls else set()
        modules = [calls[at] for at in places if at >= 0 and calls[at].training is not None]
        now = {id(call.callee()) for call in modules if call in tape.calls}
        return -1 in places or any(id(call.callee()) in now for call in modules if call not in tape.calls)


def diagnose(
    scene: Scene,
    goal: Goal,
    message: str,
    site: Site | None,
    graph: FailedGraph,
    updated_at: Callable[[Tensor], Site | None],
) -> Finding:
    rule = inplace_modification.RULE
    match = _SHAPE_AND_VERSION.search(message)
    if not match:
        return Finding(rule, "a tensor that backward needs was changed in place", site=site)
    shape, version = [int(size) for size in re.findall(r"\d+", match[1])], int(match[2])
    rerun = Rerun(scene, goal)
    if changed := (log := _logged(rerun)).changed(shape):
        return _of_activation(changed, log.writes.get(key_of(changed.tensor)), site)
    # A linear layer saves its weight transposed.
    weights = [p for p in graph.stale_leaves if torch_compat.version(p) == version and sorted(p.shape) == sorted(shape)]
    if weights:
        finding = _of_weight(rerun, log, weights[0], updated_at(weights[0]), site)
        if rerun.continues_an_older_graph or graph.reaches_an_earlier_step(scene.tape):
            finding.evidence.append("the graph reaches back into an earlier step")
            finding.fix, finding.can_be_replayed = _CARRIED_OVER, False
        return finding
    # The write may have come after the loss, as in a metric that rounds the output.
    writes = [call for call in scene.tape.calls if call.in_place and call.results is not None]
    if writes and (changed := (log := _logged(Rerun(scene, Goal(goal.tensors, calls=writes)))).changed(shape)):
        return _of_activation(changed, log.writes.get(key_of(changed.tensor)), site)
    return Finding(rule, f"a tensor of shape {shape} that backward needs was changed in place", site=site)


def _logged(rerun: Rerun) -> _WriteLog:
    log = _WriteLog(rerun.scene)
    with torch.autograd.graph.saved_tensors_hooks(log.pack, lambda tensor: tensor):
        rerun.run(log, backward=False)
    return log


def _of_activation(saved: _Saved, writer: Place | None, site: Site | None) -> Finding:
    what = saved.name or (f"the result of {saved.made.op}" if saved.made else "a tensor")
    where = [saved.made.module, str(saved.made.site or "")] if saved.made and not saved.name else []
    what += f" ({', '.join(filter(None, where))})" if any(where) else ""
    # Backward may have saved a view of a weight or buffer.
    what += "" if saved.name else f", of shape {list(saved.tensor.shape)},"
    summary = f"{what} was changed in place, but backward needs it as it was"
    if writer is None:
        return Finding(inplace_modification.RULE, summary, site=site)
    if writer.op in _OUT_OF_PLACE and writer.site and re.search(rf"[-+*/]=|\.{writer.op}_\(", writer.site.text):
        fix = f"write it out of place: {_OUT_OF_PLACE[writer.op]}"
    elif writer.op == "embedding_renorm":
        fix = "max_norm rescales the table in each lookup: clone the weight where you use it directly, or drop max_norm"
    elif writer.op in _ASSIGNMENTS and (saved.name or _is_a_slice(saved.tensor)):
        fix = "clone it where it is read, as in h[:, t].clone(), or collect the pieces in a list and torch.stack them"
    elif writer.op in _ASSIGNMENTS:
        fix = "change a copy: x = x.clone() before this line, or collect the pieces in a list and torch.stack them"
    else:
        fix = "pass inplace=False, or use the form of the op without the trailing underscore"
    return Finding(inplace_modification.RULE, summary, fix, f"{writer.op}_", writer.module, writer.site or site)


def _is_a_slice(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() < torch_compat.storage_bytes(tensor)


def _of_weight(rerun: Rerun, log: _WriteLog, weight: Tensor, writer: Site | None, site: Site | None) -> Finding:
    models = rerun.scene.models
    name = next((name for name, tensor in models.named_state().items() if tensor is weight), None)
    owner = name.rpartition(".")[0] if name else None
    what = name or f"a parameter of shape {list(weight.shape)}"
    summary = f"{what} was updated in place between a forward pass and the backward pass that needs its old value"
    fix = "run every backward() before the first step(), or run the forward pass again after the step"
    if writer and re.search(r"\w_\(|[-+*/]=", writer.text) and "step" not in writer.text:
        fix = "move this line to after the last backward(), or run the forward pass again after it"
    finding = Finding(
        inplace_modification.RULE, summary, fix, module=owner or None, site=writer or site, weights="as-found"
    )
    if site:
        finding.evidence.append(f"the backward pass that failed is at {site}")
    calls = log.module_calls[owner or ""]
    if calls > 1:
        finding.evidence.append(
            f"{owner} was called {'twice' if calls == 2 else f'{calls} times'} in that forward pass"
        )
        if unused := _never_called(rerun, log, owner or ""):
            finding.fix = f"{unused} is never called: was the second call to {owner} meant for it? Otherwise, {fix}"
    return finding


def _never_called(rerun: Rerun, log: _WriteLog, owner: str) -> str | None:
    """A layer beside `owner` that has weights and was not used: the sign of a slip in copying a line."""
    parent = owner.rpartition(".")[0]
    layers = (name.rpartition(".")[0] for name in rerun.scene.models.named_state())
    return next(
        (name for name in layers if name and name.rpartition(".")[0] == parent and not log.module_calls[name]), None
    )
