"""An exception that no other rule covers ended the training."""

from stepwatch.rules import Rule

RULE = Rule("crash", "fault", "read the error at this line")

_FAMILIAR = {
    "more than 1 value per channel": "BatchNorm needs two rows; drop the last batch: DataLoader(..., drop_last=True)",
    "through the graph a second time": "detach what you carry from step to step, as in hidden = hidden.detach()",
    "to be on the same device": "move the batch to the model's device: x = x.to(next(model.parameters()).device)",
    "each tensor to be equal size": "resize or pad the samples, or give the DataLoader a collate_fn that does",
}


def advice_for(message: str) -> str | None:
    return next((advice for phrase, advice in _FAMILIAR.items() if phrase in message), None)
