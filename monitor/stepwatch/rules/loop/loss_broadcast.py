"""A loss got shapes such as [N, 1] and [N], and so compares every prediction with every target."""

from stepwatch.rules import Rule

RULE = Rule("loss-broadcast", "warning", "make the shapes equal: loss = criterion(output.view_as(target), target)")
