"""After an evaluation, training went on in eval mode. Layers that were frozen on purpose do not count."""

from stepwatch.rules import Rule

RULE = Rule("eval-mode-training", "warning", "call model.train() at the start of every epoch")
