"""What a step with no loader used besides its model's arguments, such as targets, rewards or a carried state."""

from __future__ import annotations

from torch import Tensor

from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.capture.tape import Operand, Outside
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Goal, Observed, Rerun

MOST_BYTES = 32 * 2**20
MOST_TENSORS = 256


def name_of_callee(callee: object) -> str:
    return str(getattr(callee, "__name__", type(callee).__name__))


def other_inputs(scene: Scene) -> list[tuple[str, Tensor]]:
    """In the order of their first use after the model's call, each with the function that it was given to."""
    calls, first = scene.tape.all_calls(), scene.step.inputs_call
    if first not in calls:
        return []
    made: set[Operand] = {*(first.results or ())}
    users: dict[Operand, str] = {}
    for call in calls[calls.index(first) + 1 :]:
        for operand in call.operands:
            is_trained = isinstance(operand, Outside) and operand.requires_grad
            if operand not in made and not is_trained and len(users) < MOST_TENSORS:
                users.setdefault(operand, name_of_callee(call.callee()))
        made.update(call.results or ())
    # What the step made before that call, such as the next batch's targets, was never held.
    numbers = [operand for operand in users if isinstance(operand, int)]
    computed = Rerun(scene, Goal(numbers)).run(Observed(scene)).values if numbers else []
    values: dict[Operand, Tensor] = dict(zip(numbers, computed, strict=False))
    found, room = [], MOST_BYTES
    for operand, function in users.items():
        tensor = operand.get() if isinstance(operand, Outside) else values.get(operand)
        if tensor is not None and not tensor.requires_grad and size_of(tensor) <= room:
            found.append((function, tensor))
            room -= size_of(tensor)
    return found
