"""Silent bugs in the shape of the loop. They need the live objects, so they are judged here and not in the daemon."""

from __future__ import annotations

from stepwatch.probe.faults import Court
from stepwatch.probe.habits.dead_units import DeadUnits
from stepwatch.probe.habits.eval_mode import EvalMode
from stepwatch.probe.habits.frozen import Frozen
from stepwatch.probe.habits.idle_updates import IdleUpdates
from stepwatch.probe.habits.losses import seen_in_the_graph
from stepwatch.probe.habits.uncleared import Uncleared
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.step.live_step import LiveStep


class Habits:
    def __init__(self, court: Court) -> None:
        self._policy = court.policy
        self.warner, models = Warner(court), court.workshop.models
        self.uncleared, self.eval_mode = Uncleared(self.warner, court.readings), EvalMode(self.warner, models)
        self.idle_updates = IdleUpdates(self.warner)
        self._dead_units, self._frozen = DeadUnits(self.warner, models), Frozen(self.warner, models, court.readings)

    def step_ended(self, step: LiveStep) -> None:
        """Called once the step's readings are on the host."""
        if not step.backwards:
            return
        if step.suspected:
            self.warner.warn_if_habitual(step.suspected, step)
        for model, was_training in step.modes.items():
            self.eval_mode.judge(model, was_training, step)
        if step.graph and step.graph.leaves:
            for finding in seen_in_the_graph(step.graph, step):
                self.warner.warn_if_habitual(finding, step)
            self._dead_units.judge(step.graph, step)
            self._frozen.judge(step.graph, step, has_updated=bool(self._policy.sees_updates))
