"""An exception that no other rule covers ended the training."""

from stepwatch.rules import Rule

RULE = Rule("crash", "fault", "read the error at this line")

_FAMILIAR = {
    "more than 1 value per channel": "BatchNorm needs two rows; drop the last batch: DataLoader(..., drop_last=True)",
    "through the graph a second time": "detach what you carry from step to step, as in hidden = hidden.detach()",
    "to be on the same device": "move the batch to the model's device: x = x.to(next(model.parameters()).device)",
    "each tensor to be equal size": "resize or pad the samples, or give the DataLoader a collate_fn that does",
    "is killed by signal: Killed": "memory ran out in a loader's worker: use fewer workers, or cache less in each",
    "is killed by signal: Bus error": "give /dev/shm more room (docker run --shm-size), or use fewer loader workers",
    "is killed by signal: Segmentation fault": "compiled code crashed in the dataset: see where with num_workers=0",
}


def advice_for(message: str) -> str | None:
    return next((advice for phrase, advice in _FAMILIAR.items() if phrase in message), None)
