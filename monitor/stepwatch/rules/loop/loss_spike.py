"""The loss or the gradient norm leapt far beyond the run's own variation, and stayed finite. Either some samples caused
it, or the model was left much worse than before. A buffer that an outlying value has thrown off counts too, as batch
norm hides such a value from the loss. An ordinary bump does not count."""

from stepwatch.rules import Rule

RULE = Rule(
    "loss-spike",
    "warning",
    "look at the samples that it names; if there are none, lower the learning rate or clip the gradients",
    gathers_samples=True,
    shows_in_a_check="by-its-samples",
)
