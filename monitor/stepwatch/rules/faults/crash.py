"""An exception that no other rule covers ended the training."""

from stepwatch.rules import Rule

RULE = Rule("crash", "fault", "read the error's message and its traceback", recognised_by="line-and-error")
ONE_ROW_FOR_BATCH_NORM = "more than 1 value per channel"
FOR_AN_UNLOADABLE_SAMPLE = "if that sample is damaged, repair it or take it out of the data"
DROP_THE_LAST = "leave the last batch out of training: DataLoader(..., drop_last=True)"
FOR_BATCH_NORM = f"BatchNorm needs two rows; {DROP_THE_LAST}"
FOR_A_SEARCH = "the search for a learning rate or batch size is not watched: run once without it, to learn the cause"

FOR_GRADIENTS_OFF = (
    "gradients are switched off at this line: look for a no_grad() around the step, "
    "or a set_grad_enabled(False) that is never undone"
)

_UNEQUAL_SAMPLES = "the samples differ in shape: resize or pad them, or give the DataLoader a collate_fn that does"
_OTHER_DTYPE = "give the input the dtype and device of the weights; NumPy makes float64, so: x = x.float()"
_NOT_LONG = "class labels and indices must be int64: labels = labels.long()"
_FAMILIAR = {
    ONE_ROW_FOR_BATCH_NORM: FOR_BATCH_NORM,
    "through the graph a second time": "detach what you carry from step to step, as in hidden = hidden.detach()\n"
    "if you add several losses up, begin the sum anew after each backward(): loss = 0",
    "to be on the same device": "move the batch to the model's device: x = x.to(next(model.parameters()).device)",
    "each tensor to be equal size": _UNEQUAL_SAMPLES,
    "element in list of batch should be of equal size": _UNEQUAL_SAMPLES,
    # What the same mistake raises in a loader's worker.
    "resize storage that is not resizable": _UNEQUAL_SAMPLES,
    "shapes cannot be multiplied": "make the layer's in_features equal to the last dimension of its input\n"
    "if earlier steps have worked, mend this input's shape instead: look for a fixed size in view or reshape",
    "must have the same dtype": _OTHER_DTYPE,
    "and bias type": _OTHER_DTYPE,
    "expected scalar type Long": _NOT_LONG,
    "target dtype to be Long": _NOT_LONG,
    "scalar types: Long, Int": _NOT_LONG,
    "Length of all samples has to be greater than 0": "drop empty sequences, or pack with lengths.clamp_min(1)",
    "constraint GreaterThan(lower_bound=0": "keep it above 0, even where softplus rounds to 0: F.softplus(raw) + 1e-6",
    "within the support": "bring the value into the distribution's support, or choose a distribution that covers it",
    "not positive-definite": "add a little to the diagonal: matrix + 1e-4 * torch.eye(n)",
    "does not require grad and does not have a grad_fn": "look for a detach(), item(), argmax() or no_grad() "
    "between the weights and the loss",
    "is killed by signal: Killed": "memory ran out in a loader's worker: use fewer workers, or cache less in each",
    "is killed by signal: Bus error": "give /dev/shm more room (docker run --shm-size), or use fewer loader workers",
    "is killed by signal: Segmentation fault": "compiled code crashed in the dataset: see where with num_workers=0",
}


def advice_for(message: str) -> str | None:
    return next((advice for phrase, advice in _FAMILIAR.items() if phrase in message), None)
