"""Runs the recorded calls of a step again, with the same weights, random state and precision."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec import Struct, structs
from torch import Tensor, nn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import is_sharded, unwrapped
from stepwatch.probe.capture.tape import Call, Operand, Outside
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.diagnosis.tracing import side_channels
from stepwatch.probe.diagnosis.tracing.isolation import Sandbox, isolated, key_of, rewind_attributes
from stepwatch.probe.diagnosis.tracing.side_channels import Place
from stepwatch.probe.runtime import randomness, sites, torch_compat, trees
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.sampling.autograd_graph import graph_nodes
from stepwatch.probe.stats.transfers import has_nonfinite, same_values

_LAST_CALLS = 12


class Field(NamedTuple):
    batch: Batch
    name: str

    @property
    def tensor(self) -> Tensor:
        return self.batch.tensor(self.batch.names.index(self.name))

    @property
    def path(self) -> tuple[Any, ...]:
        return self.batch.paths[self.batch.names.index(self.name)]


Substitute = Callable[[Field, Tensor], Tensor]


def in_place_of(batch: Batch, fields: dict[tuple[Any, ...], Tensor]) -> Substitute:
    return lambda field, tensor: (
        fields[field.path].to(tensor.device, tensor.dtype, copy=True) if field.batch is batch else tensor
    )


@dataclass
class WithLists:
    """A substitute that also replaces the batch's lists, such as its lengths. They are known by their ids."""

    tensors: Substitute
    lists: dict[int, Sequence[Any]]

    def __call__(self, field: Field, tensor: Tensor) -> Tensor:
        return self.tensors(field, tensor)


class Goal(Struct):
    """What to compute: these tensors and, with `backward`, their gradients. With no tensors, the tape's last calls."""

    tensors: Sequence[Operand] = ()
    seeds: Sequence[Operand] = ()
    backward: bool = False
    calls: Sequence[Call] = ()


@dataclass
class Outcome:
    values: list[Tensor] = field(default_factory=list)
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each leaf, with its gradient."""
    buffers: list[Tensor] = field(default_factory=list)
    error: Exception | None = None

    def nonfinite(self) -> Iterator[Tensor]:
        tensors = [*self.values, *(gradient for _, gradient in self.gradients), *self.buffers]
        return (tensor for tensor in tensors if has_nonfinite(tensor))


class Observed(Sandbox):
    """A sandbox that is told where the re-run is. Subclasses look at the ops."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene.deadline)
        self.models = scene.models
        self.call: Call | None = None
        self.module_calls: Counter[str] = Counter()
        self._stack: list[str] = []

    def began(self) -> None:
        """The modules' state has been swapped for copies."""

    def note_call(self, call: Call | None) -> None:
        self.call = call

    def entered(self, tensor: Tensor, fields: list[Field]) -> None:
        """`tensor` stands for these batch fields."""

    def note_stored(self, tensor: Tensor) -> None:
        """The loop writes to it."""

    @property
    def module(self) -> str | None:
        return self._stack[-1] if self._stack else None

    @property
    def site(self) -> Site | None:
        return sites.here(stop=Rerun.run.__code__) or (self.call.site if self.call else None)

    def module_called(self, module: nn.Module) -> None:
        self._stack.append(name := self.models.name_of(module))
        self.module_calls[name] += 1

    def module_returned(self, module: nn.Module, output: object) -> None:
        """Not after an error, so that the stack then says where it happened."""
        self._stack.pop()


class Rerun:
    def __init__(self, scene: Scene, goal: Goal) -> None:
        self.scene, self._goal = scene, goal
        calls = scene.tape.all_calls()
        self._last = list(goal.calls) or ([] if goal.tensors else calls[-_LAST_CALLS:])
        makers = side_channels.side_outputs(calls, goal.tensors)
        self.calls = _needed(calls, [*goal.tensors, *goal.seeds], self._last, makers)
        used = {*goal.tensors, *(operand for call in self.calls for operand in call.operands)}
        self._side_outputs = {each: maker for each, maker in makers.items() if each in used and maker in self.calls}
        self._needed_hooks = side_channels.holding(scene.own_hooks(), self._side_outputs) if makers else []
        self._fields = self._find_fields()
        self._attributes = [
            (module, name, fields)
            for module, name, tensor in side_channels.attribute_tensors(self.calls)
            # A constant of whole numbers, such as a range, may equal a field by chance.
            if (fields := _fields_like(tensor, scene.step.batches, or_a_copy=tensor.is_floating_point()))
        ]

    @property
    def fields(self) -> set[Field]:
        return set[Field]().union(*self._fields.values(), *(fields for _, _, fields in self._attributes))

    @property
    def follows_the_whole_batch(self) -> bool:
        """Whether all that the step has computed from its batch is in the recorded calls."""
        scene = self.scene
        # A hook may hand a layer's output to the loss, past the recorded calls.
        is_disguised = any(each.was_exported for each in scene.step.batches) or scene.own_hooks() or self._side_outputs
        # Until a step has built a graph it may be an evaluation, so what follows a teacher's call may not be recorded.
        has_a_gap = any(call.training is not None and not call.grad_enabled for call in scene.tape.all_calls())
        return bool(self.fields and scene.step.batches) and not (
            is_disguised or has_a_gap or scene.step.has_unrecorded_code
        )

    @property
    def inputs(self) -> list[Tensor]:
        """The data that its calls are given and do not make."""
        outside = {o: None for call in self.calls for o in call.operands if isinstance(o, Outside)}
        return [tensor for o in outside if not o.requires_grad and (tensor := o.get()) is not None]

    def with_batch(self, batch: Batch) -> Rerun:
        """The same calls, with some of its inputs taken for the step's batch."""
        other = copy.copy(self)
        other._fields = self._fields_in([batch])
        return other

    @property
    def continues_an_older_graph(self) -> bool:
        loose = {id(parameter) for parameter in self.scene.tape.loose_parameters()}
        outside = {o for call in self.calls for o in call.operands if isinstance(o, Outside)} - {*self._side_outputs}
        modules = [(id(c.callee()), c in self.scene.tape.calls) for c in self.calls if c.training is not None]
        feeds_itself = any((module, False) in modules for module, is_of_this_step in modules if is_of_this_step)
        made = {number for call in self.calls for number in call.results or ()}
        began_off_the_tape = any(isinstance(o, int) and o not in made for o in self._goal.tensors)
        return feeds_itself or began_off_the_tape or any(o.requires_grad and id(o.get()) not in loose for o in outside)

    def run(self, mode: Observed, substitute: Substitute | None = None, backward: bool | None = None) -> Outcome:
        outcome = Outcome()
        if device.lost:
            return Outcome(error=Abort("the device can no longer be used"))
        if torch_compat.Feature.RERUNS in torch_compat.missing:
            return Outcome(error=Abort(f"torch {torch.__version__} cannot run a step again safely"))
        callees = [call.callee() for call in self.calls]
        modules = [unwrapped(callee) for callee in callees if isinstance(callee, nn.Module)]
        if any(map(is_sharded, modules)):
            return Outcome(error=Abort("the model is sharded, and one rank cannot run it; `stepwatch replay` can"))
        used = [*callees, *(call.args for call in self.calls)]
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(isolated(self.scene, modules, used, self._needed_hooks, mode))
                places = side_channels.places_of(self._side_outputs, self.calls, [*modules])
            except Abort as error:
                return Outcome(error=error)
            stack.enter_context(self.scene.state.rerun(mode))
            mode.began()
            buffers = [(m, path) for m in mode.models for path, b in m.buffers().items() if not has_nonfinite(b)]
            values = _Values(mode, self._fields, substitute)
            try:
                for call in self.calls:
                    values.prepare(call.operands)
                values.prepare([*self._goal.tensors, *self._goal.seeds])
                for module, name, fields in self._attributes:
                    vars(module)[name] = values.entering(vars(module)[name], fields)
                rewind_attributes(self.scene, modules, mode)
                for tensor in (each for model in mode.models for each in model.carried.changing()):
                    mode.note_stored(tensor)
                with mode:
                    self._forward(mode, values, places, outcome)
                    if self._goal.backward if backward is None else backward:
                        self._backward(mode, values, outcome)
            except ReferenceError as error:
                outcome.error = Abort(str(error))
            except Exception as error:
                outcome.error = error.with_traceback(None)
            outcome.buffers = [buffer for model, path in buffers if (buffer := model.buffers().get(path)) is not None]
        return outcome

    def _forward(self, mode: Observed, values: _Values, places: dict[Outside, list[Place]], outcome: Outcome) -> None:
        uses = Counter(o for call in self.calls for o in call.operands if isinstance(o, int))
        uses.update(o for o in [*self._goal.tensors, *self._goal.seeds] if isinstance(o, int))
        for call in self.calls:
            mode.note_call(call)
            first_node = torch_compat.next_node_number()
            results = trees.tensors_in(_invoke(call, [values[operand] for operand in call.operands], values.lists))
            for left in (operand for operand, maker in self._side_outputs.items() if maker is call):
                made = (place.made_since(first_node) for place in places[left])
                values.made[left] = next((tensor for tensor in made if tensor is not None), values[left])
            for number, tensor in zip(call.results or (), results, strict=False):
                if uses[number]:
                    values.made[number] = tensor
                    values.note_result(number, tensor)
            if call in self._goal.calls:
                outcome.values += results
            for number in (operand for operand in call.operands if isinstance(operand, int)):
                uses[number] -= 1
                if not uses[number]:
                    values.made.pop(number, None)
        outcome.values += [values[operand] for operand in self._goal.tensors]

    def _backward(self, mode: Observed, values: _Values, outcome: Outcome) -> None:
        mode.note_call(None)
        roots = [value for value in outcome.values if value.requires_grad]
        if leaves := graph_leaves(roots):
            given = [values[operand] for operand in self._goal.seeds]
            seeds = given if len(given) == len(roots) else [torch.ones_like(root) for root in roots]
            gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
            outcome.gradients = [(leaf, g) for leaf, g in zip(leaves, gradients, strict=True) if g is not None]

    def _find_fields(self) -> dict[Operand, list[Field]]:
        step = self.scene.step
        if not step.batches and step.inputs and step.inputs_call:
            operands = step.inputs_call.operands
            return {o: [Field(step.inputs, name)] for o, name in zip(operands, step.inputs.names, strict=False)}
        given = (o for call in self.calls for o in call.operands if isinstance(o, Outside))
        others = [o.batch for o in given if o.batch and o.batch.kept] if step.batches else []
        return self._fields_in([*dict.fromkeys([*step.batches, *others])])

    def _fields_in(self, batches: Sequence[Batch]) -> dict[Operand, list[Field]]:
        outside = {o for call in self.calls for o in call.operands if isinstance(o, Outside)}
        return {
            o: found for o in outside if (tensor := o.get()) is not None and (found := _fields_like(tensor, batches))
        }


class _Values:
    """The tensors of one re-run, by operand."""

    def __init__(self, mode: Observed, fields: dict[Operand, list[Field]], substitute: Substitute | None) -> None:
        self._mode, self._fields, self._substitute = mode, fields, substitute
        self.made: dict[Operand, Tensor] = {}
        self._first_in: dict[int, Outside] = {}
        self.lists = substitute.lists if isinstance(substitute, WithLists) else {}

    def __getitem__(self, operand: Operand) -> Tensor:
        if operand not in self.made:
            raise Abort("the step uses a tensor that has since been freed")
        return self.made[operand]

    def prepare(self, operands: Sequence[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, Outside) and operand not in self.made and (tensor := operand.get()) is not None:
                needs_a_copy = self._shares_a_fields_memory(operand, tensor) or operand.is_as_first_seen
                # `.data` shares the memory, but not the gradient, the hooks or the version counter.
                self.made[operand] = self._mode.adopt(tensor.data.clone()) if needs_a_copy else tensor.data
                if operand.is_rewritten:
                    self._mode.note_stored(self.made[operand])
                self.note_result(operand, self.made[operand])
                if operand.requires_grad:
                    self.made[operand].requires_grad_()

    def _shares_a_fields_memory(self, operand: Outside, tensor: Tensor) -> bool:
        """Tensors are traced by their memory, and a list of samples may be made of views of one table."""
        key = key_of(tensor) if operand in self._fields else None
        return key is not None and self._first_in.setdefault(key, operand) is not operand

    def note_result(self, operand: Operand, tensor: Tensor) -> None:
        if fields := self._fields.get(operand):
            self.made[operand] = self.entering(tensor, fields)

    def entering(self, tensor: Tensor, fields: list[Field]) -> Tensor:
        tensor = self._substitute(fields[0], tensor) if self._substitute else tensor
        self._mode.entered(tensor, fields)
        return tensor


def graph_leaves(roots: Sequence[Tensor]) -> list[Tensor]:
    """The trainable tensors that `roots` depend on, nearest first."""
    return [node.variable for node in graph_nodes(list(roots)) if hasattr(node, "variable")]


def _with_lists(skeleton: Any, lists: dict[int, Sequence[Any]]) -> Any:
    if type(skeleton) is trees.Branch:
        return skeleton._replace(children=[_with_lists(child, lists) for child in skeleton.children])
    if id(skeleton) in lists:
        return copy.copy(lists[id(skeleton)])
    # The keyword arguments, where none is a tensor.
    is_holder = type(skeleton) is dict and any(id(value) in lists for value in skeleton.values())
    return {key: lists.get(id(value), value) for key, value in skeleton.items()} if is_holder else skeleton


def _invoke(call: Call, tensors: list[Tensor], lists: dict[int, Sequence[Any]]) -> object:
    callee = call.callee()
    if callee is None:
        raise Abort("a model of the step has since been freed")
    if isinstance(callee, nn.Module):
        callee, wrapper = unwrapped(callee), callee
        if getattr(wrapper, "device_ids", None) and (first := next(callee.parameters(), None)) is not None:
            # DataParallel and DistributedDataParallel move their inputs themselves.
            tensors = [tensor.to(first.device) for tensor in tensors]
        if callee.training != call.training:
            for member in callee.modules():
                member.training = bool(call.training)
    if call.random:
        randomness.restore(call.random)
    if lists:
        call = structs.replace(call, args=_with_lists(call.args, lists), kwargs=_with_lists(call.kwargs, lists))
    args, kwargs = call.arguments(tensors)
    with torch.set_grad_enabled(call.grad_enabled), contextlib.ExitStack() as stack:
        dtypes = call.autocast or {}
        for kind in {"cpu", *dtypes, *(["cuda"] if torch.cuda.is_initialized() else [])}:
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=False))
        return callee(*args, **kwargs)


def _needed(calls: list[Call], wanted: list[Operand], last: list[Call], makers: dict[Outside, Call]) -> list[Call]:
    """The calls that lead to what is wanted, with every write that may have reached one of their tensors."""
    numbers = {operand for operand in wanted if isinstance(operand, int)}
    needed: list[Call] = []
    called_for = {*last, *(makers[operand] for operand in wanted if isinstance(operand, Outside) and operand in makers)}
    for call in reversed(calls):
        is_lost = any(isinstance(o, int) or o.is_as_first_seen for o in call.operands[:1])
        writes = call.in_place or (type(call.target) is torch.ScriptFunction and not call.results)
        completed_write = writes and call.results is not None and is_lost
        if call in called_for or (needed and completed_write) or not numbers.isdisjoint(call.results or ()):
            needed.append(call)
            called_for.update(makers[o] for o in call.operands if isinstance(o, Outside) and o in makers)
            numbers.update(operand for operand in call.operands if isinstance(operand, int))
    # A call that raised earlier was caught by the script, and must not end this run.
    runnable, made = [], set[int]()
    for call in reversed(needed):
        has_inputs = all(isinstance(operand, Outside) or operand in made for operand in call.operands)
        if has_inputs and (call.results is not None or call is needed[0]):
            runnable.append(call)
            made.update(call.results or ())
    return runnable


def _fields_like(tensor: Tensor, batches: Sequence[Batch], *, or_a_copy: bool = True) -> list[Field]:
    """The fields that a tensor is, or is a copy of on another device or in another dtype."""
    for batch in batches:
        for (name, kept), given in zip(batch.fields.items(), batch.given, strict=False):
            if given() is tensor or kept is tensor:
                return [Field(batch, name)]
    if not or_a_copy:
        return []
    candidates = [Field(batch, name) for batch in batches for name in batch.fields]
    return [candidate for candidate in candidates if same_values(tensor, candidate.tensor)]
