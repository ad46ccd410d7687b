"""Follows a re-run op by op: which batch fields each tensor was made from, and where each NaN or Inf was born."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing import innermost
from stepwatch.probe.diagnosis.tracing.isolation import key_of, written_arguments
from stepwatch.probe.diagnosis.tracing.rerun import Field, Observed, Rerun
from stepwatch.probe.guards.conditions import Condition
from stepwatch.probe.guards.violations import as_the_user_calls_it
from stepwatch.probe.runtime import torch_compat, trees
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import has_nonfinite, readable

_FAMILIAR_NAMES = {
    "addmm": "linear",
    "mm": "matmul",
    "bmm": "matmul",
    "to": "cast",
    "to_copy": "cast",
    "nll_loss_forward": "cross_entropy",
    "nll_loss2d_forward": "cross_entropy",
    "linalg_vector_norm": "norm",
    "safe_softmax": "softmax",
    "rsub": "sub",
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize"}
_VIEWS_OR_COPIES = {"cast", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_FILLS = {
    "full",
    "full_like",
    "new_full",
    "fill",
    "masked_fill",
    "scalar_tensor",
    "index_fill",
    "scatter",
    "constant_pad_nd",
}
_KEEP_A_TABLE = {"ctc_loss", "attention"}
"""What they return for their backward pass is padded with infinities, or with whatever the memory held."""
_TURN_INF_INTO_ZERO = {"div", "reciprocal", "rsqrt", "pow"}
_HARMLESS = {"isnan", "isinf", "eq", "ne", "cast", "clone"}
"""A value that is only tested, copied, or moved to its device or dtype, is blamed on the op that then uses it."""
_ORDERINGS = {"lt", "le", "gt", "ge", "bucketize", "searchsorted"}
"""NaN has no place in an order, so an index that is counted from their results may be one too small or large."""
_LOOKUPS = {"index", "index_select", "embedding", "gather"}
_COUNTING = {"sum", "cumsum", "add", "sub", "cast"}
_DRAWS = {"bernoulli", "normal", "log_normal", "uniform", "random", "exponential", "cauchy", "geometric"}
_OVERWRITE = {"copy", "fill", "zero", *_DRAWS}
"""In place, these do not read what was there, which may be uninitialised."""
_LARGEST_USUAL_RECIPROCAL = 1e15


class Place(NamedTuple):
    op: str
    site: Site | None
    module: str | None
    innermost: Site | None = None


@dataclass(eq=False)
class Origin:
    """Where a non-finite value came from."""

    kind: Literal["op", "input", "state", "outside"]
    place: Place
    nan: int
    inf: int
    dtype: torch.dtype
    along_axes: list[Tensor]
    """For each dimension, the positions along it that hold a bad value."""
    first_value: float
    deliberate: bool = False
    """An infinity that looks like a mask. It is blamed only if it reaches the loss as it is."""
    backward: bool = False
    operands: list[float | Tensor] = field(default_factory=list)
    """Numbers at the first bad position for an element-wise op, else whole tensors."""
    typical: float = 0.0
    """How large the rest of the result is."""
    divides_by_tiny_values: bool = False
    is_free_of_weights: bool = False
    """The op's operands, or its divisor, are empty or made from the batch alone."""
    is_stored: bool = False
    """The batch has only looked the op's operands, or its divisor, up in a tensor that the loop writes to."""
    name: str | None = None
    began_so: bool = False
    """Of a weight or a buffer: it was not finite when its model was first seen."""
    fields: frozenset[Field] = frozenset()
    tensor: Tensor | None = None
    """Kept where it came from outside the step."""
    picked: Tensor | None = None
    """The rows that the step has taken from such a tensor."""
    is_in_own_rows: bool = False
    """They are those of the samples themselves, as with a loader of indices."""
    lengths: Tensor | None = None
    """The length of each row's target, for an op that takes them all end to end."""
    serial: int = field(default_factory=itertools.count().__next__)
    """Rises with each that is found."""


@dataclass(frozen=True)
class Trace:
    fields: frozenset[Field] = frozenset()
    layer: str | None = None
    """The last module whose weights went into it."""
    origin: Origin | None = None
    absorbed: Origin | None = None
    """An overflow upstream that a division has turned into an innocent-looking zero."""
    miscounted: tuple[Origin, list[bool]] | None = None
    """A NaN in a comparison from which these whole numbers are counted, and the rows that held one."""
    is_made_from_nothing: bool = False
    """It goes back to ops such as `randint` and `arange` alone."""
    has_state: bool = False
    """A model's weight or buffer has gone into it."""
    is_stored: bool = False
    """It comes from a tensor that the loop writes to. The batch has at most chosen the rows."""


def op_name(op: torch_compat.Operator) -> str:
    name = str(op.overloadpacket.__name__).strip("_").removeprefix("native_").removeprefix("cudnn_")
    return "attention" if "scaled_dot_product" in name else _FAMILIAR_NAMES.get(name, name)


class _State(NamedTuple):
    """A weight or a buffer. Several may lie in one storage, as an LSTM's do on a GPU."""

    offset: int
    name: str
    layer: str | None
    began_nonfinite: bool


class Tracer(Observed):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._traces: dict[int | None, Trace] = {}
        self._state: dict[int, list[_State]] = {}
        self._forward_ops: dict[int, tuple[Place, list[Any]]] = {}
        self.latest_nan: Origin | None = None
        self.innermost: Site | None = None
        """Of the latest op."""

    def began(self) -> None:
        for model in self.models:
            for path, tensor in model.state().items():
                if (key := key_of(tensor)) is not None:
                    layer = model.label(path.rpartition(".")[0]) if isinstance(tensor, torch.nn.Parameter) else None
                    state = _State(int(tensor.storage_offset()), model.label(path), layer, model.began_nonfinite(path))
                    self._state.setdefault(key, []).insert(0, state)
                    self._traces[key] = Trace(layer=layer, has_state=True)

    def entered(self, tensor: Tensor, fields: list[Field]) -> None:
        trace = self.trace_of(tensor)
        # A value that the step's own code made keeps that origin; one that it only picked out is the batch's.
        origin = trace.origin if trace.origin and trace.origin.kind == "op" else None
        self._traces[_trace_key(tensor)] = replace(trace, fields=frozenset(fields), origin=origin, is_stored=False)

    def note_stored(self, tensor: Tensor) -> None:
        if (key := key_of(tensor)) is not None:
            self._traces[key] = replace(self.trace_of(tensor), is_stored=True)

    def trace_of(self, tensor: Tensor) -> Trace:
        return self._traces.get(_trace_key(tensor), Trace())

    def state_name(self, tensor: Tensor) -> str | None:
        return state.name if (state := self._state_of(tensor)) else None

    def nan_behind(self, condition: Condition) -> Origin | None:
        """If an index breaks it only in rows that were counted from a NaN."""
        if (miscounted := self.trace_of(condition.tensor).miscounted) is None:
            return None
        (origin, held_a_nan), broken = miscounted, condition.broken()
        if broken.shape[:1] != (len(held_a_nan),):
            return None
        return origin if all(map(operator.le, along_axis(broken, 0).tolist(), held_a_nan)) else None

    def origin_of(self, tensor: Tensor, consumer: str = "") -> Origin:
        """For a tensor that is known to be bad."""
        key, trace = key_of(tensor), self.trace_of(tensor)
        if (origin := trace.origin) is not None:
            if consumer and origin.kind != "op" and origin.place.op in _HARMLESS:
                origin = replace(origin, place=self._place_of(consumer))
                self._traces[key] = replace(trace, origin=origin)
            return origin
        origin = _describe("outside", self._place_of(consumer), tensor)
        origin.fields, origin.deliberate, origin.tensor = trace.fields, not origin.nan, tensor
        if state := self._state_of(tensor):
            origin.kind, origin.name, origin.began_so = "state", state.name, state.began_nonfinite
            origin.deliberate &= origin.began_so
        elif trace.fields:
            origin.kind = "input"
        elif tensor.numel() == 1 and not origin.nan:
            origin.kind = "op"
        self._traces[key] = replace(trace, origin=origin)
        return origin

    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = op_name(op)
        if op.is_view or name in _UNINITIALISED:
            result = super().run(op, args, kwargs)
            if name.startswith(("empty", "new_empty", "lift_fresh")):
                # Its memory may have been another tensor's.
                self._traces.pop(_trace_key(result), None)
            # Under `inference_mode`, an op such as `to` or `reshape` arrives whole, and may have made a copy.
            if not (name in _VIEWS_OR_COPIES and _trace_key(result) != _trace_key(args[0])):
                return result
        given = [*args, *kwargs.values()]
        self.innermost = innermost.here(stop=Rerun.run.__code__) or innermost.at(self.call.site if self.call else None)
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        inputs = [] if takes_only_a_shape else [t for t in trees.tensors_in(given) if _trace_key(t) is not None]
        read = inputs[1:] if name in _OVERWRITE and op.overloadpacket.__name__.endswith("_") else inputs
        carriers = [(~_dense(t).isfinite(), self.origin_of(t, name)) for t in read if has_nonfinite(t)]
        self.latest_nan = next((origin for _, origin in carriers if not origin.deliberate), self.latest_nan)
        written = [args[position] for position, _ in written_arguments(op) if position < len(args)]
        pointwise = torch_compat.POINTWISE in op.tags
        operands = (
            [a.clone() if pointwise and a is written[0] else a for a in args]
            if written and isinstance(written[0], Tensor)
            else list(args)
        )
        place, forward_operands = self._locate(name, operands)
        traces = [self.trace_of(tensor) for tensor in inputs]
        merged = Trace(
            frozenset().union(*(trace.fields for trace in traces)),
            next((state.layer for state in map(self._state_of, inputs) if state and state.layer), None)
            or next((trace.layer for trace in traces if trace.layer), None),
            absorbed=next((trace.absorbed for trace in traces if trace.absorbed), None),
            is_made_from_nothing=all(trace.is_made_from_nothing for trace in traces),
            has_state=any(trace.has_state for trace in traces),
            is_stored=(
                any(trace.is_stored for trace in traces[:1]) and not self._reads_own_rows(inputs)
                if name in _LOOKUPS
                else _come_from_a_store(traces)
            ),
        )
        if name in _TURN_INF_INTO_ZERO:
            merged = replace(merged, absorbed=next((o for _, o in carriers if not o.deliberate), merged.absorbed))
        elif name in _ORDERINGS:
            compared = ((self.origin_of(t), rows) for t in read if carriers and any(rows := nan_rows(t)))
            merged = replace(merged, miscounted=next(compared, None))
        elif name in _COUNTING:
            merged = replace(merged, miscounted=next(filter(None, (trace.miscounted for trace in traces)), None))
        result = super().run(op, args, kwargs)
        overwritten = {id(tensor) for tensor in trees.tensors_in(written)}
        for tensor in {id(t): t for t in trees.tensors_in([result, written]) if _trace_key(t) is not None}.values():
            origin = self.trace_of(tensor).origin if id(tensor) in overwritten else None
            if has_nonfinite(tensor):
                deciding = inputs[1:] if name == "div" else inputs
                has_weights = any(t.numel() and not self._is_only_data(t) for t in deciding)
                is_stored = _were_picked_from_a_store(traces[1:] if name == "div" else traces)
                birth = _Birth(name, place, pointwise, operands, forward_operands, merged, has_weights, is_stored)
                values = _dense(tensor)
                origin = _inherited(values, _takes_masks(name, read), pointwise, carriers)
                origin = origin or birth.origin(values, carriers)
                if origin.kind == "outside" and name in ("index", "index_select"):
                    # Rows that were picked from a table of data.
                    picked = replace(_describe("outside", place, tensor), picked=tensor)
                    is_computed = origin.place.op not in (name, *_HARMLESS)
                    picked = replace(origin, along_axes=picked.along_axes) if is_computed else picked
                    origin = replace(picked, deliberate=origin.deliberate, fields=merged.fields)
                    origin.is_stored, origin.is_in_own_rows = merged.is_stored, self._reads_own_rows(inputs)
                elif origin.kind == "input" and name in ("linear", "matmul", "convolution"):
                    # No mask is multiplied by weights.
                    origin = replace(origin, deliberate=False)
                elif name in _KEEP_A_TABLE and forward_operands is None and tensor is not trees.tensors_in(result)[0]:
                    origin = replace(origin, deliberate=True)
                self.latest_nan = self.latest_nan if origin.deliberate else origin
            elif name == "cast" and carriers and not tensor.is_floating_point():
                origin = carriers[0][1]
            elif not tensor.is_floating_point():
                origin = next(
                    (t.origin for x, t in zip(inputs, traces, strict=True) if not x.is_floating_point()), None
                )
            self._traces[_trace_key(tensor)] = replace(merged, origin=origin)
        return result

    def _reads_own_rows(self, table_and_indices: list[Tensor]) -> bool:
        indices = table_and_indices[1:2]
        return any(_are_own_rows(each, field.batch) for each in indices for field in self.trace_of(each).fields)

    def _state_of(self, tensor: Tensor) -> _State | None:
        sharing = self._state.get(key, ()) if (key := key_of(tensor)) is not None else ()
        before = (state for state in sharing if state.offset <= tensor.storage_offset())
        return max(before, key=lambda state: state.offset, default=None)

    def _is_only_data(self, tensor: Tensor) -> bool:
        trace = self.trace_of(tensor)
        return bool(trace.fields) and not (trace.has_state or tensor.requires_grad)

    def _place_of(self, op: str) -> Place:
        """It walks the stack."""
        site, module = self.site, self.module
        return Place(as_the_user_calls_it(op, module, site), site, module, self.innermost)

    def _locate(self, name: str, operands: list[Any]) -> tuple[Place, list[Any] | None]:
        """The op's place. For an op of the backward pass, the place and operands of the forward op that it serves."""
        node = torch_compat.current_backward_node()
        if node is None or torch.is_grad_enabled():
            place = self._place_of(name)
            self._forward_ops.setdefault(torch_compat.next_node_number() - 1, (place, operands))
            if node is None:
                return place, None
        unknown = Place(node.name().removesuffix("0").removesuffix("Backward"), None, None)
        place, forward_operands = self._forward_ops.get(torch_compat.node_number(node), (unknown, []))
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return Place(unknown.op, self.site or place.site, place.module), []
        return place, forward_operands


def _are_own_rows(rows: Tensor, batch: Batch) -> bool:
    """The samples' dataset indices, or all that the loader gives."""
    given = [each.tolist() for each in batch.tensors if len(batch.names) == 1 == each.dim() and not each.is_meta]
    return rows.dim() == 1 and rows.tolist() in (batch.indices(), batch.loader_indices(), *given)


def _come_from_a_store(traces: list[Trace]) -> bool:
    is_mixed = any(each.has_state or (each.fields and not each.is_stored) for each in traces)
    return not is_mixed and any(each.is_stored for each in traces)


def _were_picked_from_a_store(traces: list[Trace]) -> bool:
    return _come_from_a_store(traces) and any(each.fields for each in traces)


def along_axis(mask: Tensor, axis: int) -> Tensor:
    """The positions along it at which the mask is set anywhere."""
    return mask.movedim(axis, 0).reshape(mask.size(axis), -1).any(1)


def nan_rows(tensor: Tensor) -> list[bool]:
    values = readable(tensor)
    if values is None or not (values.dim() and values.numel()):
        return []
    rows: list[bool] = along_axis(values.isnan(), 0).tolist()
    return rows


def _trace_key(tensor: Tensor) -> int | None:
    """An empty tensor has no values to read, but still comes from somewhere: its mean is NaN."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not torch_compat.is_nested(tensor)
    return torch_compat.storage_key(tensor) if is_plain and not tensor.numel() else key_of(tensor)


def _takes_masks(name: str, inputs: list[Tensor]) -> bool:
    """Whether the op's infinite inputs may all be meant as masks."""
    return ("softmax" in name or name == "attention") and not any(_dense(t).isposinf().any() for t in inputs)


def _inherited(
    result: Tensor, takes_masks: bool, pointwise: bool, carriers: list[tuple[Tensor, Origin]]
) -> Origin | None:
    """The origin that a bad result takes over from the op's inputs; None if the op is where it went wrong."""
    bad, has_nan = ~result.isfinite(), bool(result.isnan().any())
    if pointwise:
        carriers = [(mask, origin) for mask, origin in carriers if bool((mask.to(bad.device) & bad).any())]
    accidents = [origin for _, origin in carriers if not origin.deliberate]
    accidents.sort(key=lambda origin: (has_nan and not origin.nan, origin.kind == "outside", origin.serial))
    if accidents and accidents[0].kind in ("op", "state"):
        return accidents[0]
    if pointwise and bool(_unexplained(result, carriers).any()):
        return None
    if accidents:
        return accidents[0]
    if has_nan:
        # A mask is meant to hold -inf, so the op that made NaN of it is to blame. Data is not.
        data = (origin for _, origin in carriers if origin.kind != "op")
        given = next((origin for origin in data if origin.kind == "input" or origin.first_value > 0), None)
        return None if given is None or takes_masks else replace(given, deliberate=False)
    return carriers[0][1] if carriers else None


def _unexplained(result: Tensor, carriers: list[tuple[Tensor, Origin]]) -> Tensor:
    fresh = ~result.isfinite()
    for mask, _ in carriers:
        fresh = fresh & ~mask.to(fresh.device)
    return fresh


class _Birth(NamedTuple):
    name: str
    place: Place
    pointwise: bool
    operands: list[Any]
    forward_operands: list[Any] | None
    trace: Trace
    has_weights: bool
    is_stored: bool

    def origin(self, result: Tensor, carriers: list[tuple[Tensor, Origin]]) -> Origin:
        fresh = _unexplained(result, carriers) if self.pointwise else None
        if fresh is None or not fresh.any():
            fresh = result.isnan() if result.isnan().any() else ~result.isfinite()
        origin = _describe("op", self.place, result, fresh)
        origin.backward, origin.fields = self.forward_operands is not None, self.trace.fields
        origin.is_stored = self.is_stored
        origin.is_free_of_weights = origin.nan > 0 and not (self.has_weights or origin.backward)
        position = int(fresh.reshape(-1).to(torch.uint8).argmax())
        given = self.operands if self.forward_operands is None else self.forward_operands
        element_wise = self.pointwise or self.name == "cast"
        numbers = [a for a in given if isinstance(a, Tensor) or (element_wise and type(a) in (int, float))]
        origin.operands = [_at(operand, result.shape, position) if element_wise else operand for operand in numbers]
        if "ctc_loss" in self.name and not origin.backward:
            origin.lengths = torch.as_tensor(given[3])
        if not result.dim():
            origin.typical = max((_typical(operand) for operand in numbers if isinstance(operand, Tensor)), default=0.0)
        elif not element_wise and numbers and numbers[0].shape[:1] == result.shape[:1]:
            # A normalisation's result is small, whatever it was given.
            origin.typical = max(origin.typical, _typical(numbers[0]))
        if self.name == "div" and len(numbers) > 1 and isinstance(numbers[1], Tensor):
            origin.divides_by_tiny_values = _typical(1 / numbers[1].detach()) > _LARGEST_USUAL_RECIPROCAL
        if self.trace.absorbed and any(isinstance(value, float) and value == 0 for value in origin.operands):
            return self.trace.absorbed
        filled = self.name in _FILLS or any(type(a) is float and math.isinf(a) for a in self.operands)
        log_of_mask = self.name == "log" and _is_a_mask(self.operands[0])
        origin.deliberate = not origin.nan and not origin.backward and (filled or log_of_mask)
        return origin


def _is_a_mask(tensor: Tensor) -> bool:
    """Probabilities that have all rounded to 0 or 1 still have a gradient."""
    return not tensor.requires_grad and bool(((tensor == 0) | (tensor == 1)).all())


def _dense(tensor: Tensor) -> Tensor:
    values = readable(tensor)
    assert values is not None
    if not tensor.is_complex():
        return values
    # The worse part stands for each number, which keeps the shape.
    real, imaginary = values.unbind(-1)
    return torch.where(imaginary.isnan() | (imaginary.abs() > real.abs()), imaginary, real)


def _at(operand: Tensor | float, shape: torch.Size, position: int) -> float | Tensor:
    if not isinstance(operand, Tensor):
        return float(operand)
    try:
        index = np.unravel_index(position, tuple(shape)) if shape else ()
        values = _dense(operand) if operand.is_complex() else operand.detach()
        return float(values.expand(shape)[tuple(int(i) for i in index)])
    except (RuntimeError, TypeError):
        return operand


def _describe(kind: Any, place: Place, tensor: Tensor, bad: Tensor | None = None) -> Origin:
    values = _dense(tensor)
    bad = ~values.isfinite() if bad is None else bad
    along_axes = [along_axis(bad, axis).cpu() for axis in range(bad.dim())]
    nan = int((values.isnan() & bad).sum())
    first = float(values[bad].reshape(-1)[0]) if bad.any() else math.nan
    return Origin(kind, place, nan, int(bad.sum()) - nan, values.dtype, along_axes, first, typical=_typical(values))


def _typical(tensor: Tensor) -> float:
    """The median of the rows' largest finite values. With one row there is nothing to compare, and it is 0."""
    values = readable(tensor)
    if values is None or not values.dim() or len(values) < 2 or not values.is_floating_point():
        return 0.0
    return float(values.abs().nan_to_num(0, 0, 0).reshape(len(values), -1).amax(1).cpu().double().median())
