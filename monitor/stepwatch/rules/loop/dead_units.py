"""Nearly all units of a ReLU layer that once were active have stopped firing for any input."""

from stepwatch.rules import Rule

RULE = Rule("dead-units", "warning", "standardise the inputs, lower the learning rate, or use nn.LeakyReLU or nn.GELU")
