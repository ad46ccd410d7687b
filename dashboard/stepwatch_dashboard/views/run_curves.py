"""The tabs that are plain curves: training, inputs and ranks."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.report.readings import Readings
from stepwatch.schema.records import OPTIMIZERS_LOSS
from stepwatch.schema.summaries import Topic
from stepwatch_dashboard import bumps, curves, markup
from stepwatch_dashboard.curves import VALIDATION, Line
from stepwatch_dashboard.views.scope import MOST_CHARTS, Scope, choose

TITLES = {
    "loss": "Loss",
    "gradient_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "seconds": "Seconds per step",
}


def show_curves(scope: Scope) -> None:
    training, evaluation = scope.read("curves"), scope.read("curves", phase="eval")
    charts = {title: [Line("training", training, name)] for name, title in TITLES.items()}
    charts[TITLES["loss"]].append(Line(VALIDATION, evaluation, "loss"))
    timing = [Line("total", training, "seconds"), Line("waiting for data", training, "data_seconds")]
    del charts[TITLES["seconds"]]
    metrics = scope.read("metrics")
    if optimizers := [name for name in metrics.series.names if name.startswith(OPTIMIZERS_LOSS)]:
        # The steps' own losses are those of all the optimizers in turn.
        del charts["Loss"][0]
        charts = {"L" + name[1:]: [Line("training", metrics, name)] for name in optimizers} | charts
        optimizers += [f"loss {number}" for number in (2, 3, 4)]
    elif "update_loss" in training.series.names:
        for name in ("loss", "gradient_norm"):
            charts[TITLES[name]][0] = Line("training", training, f"update_{name}")
        charts = {title + " of each update" * (title != "Learning rate"): lines for title, lines in charts.items()}
        charts["Loss of each batch"] = [Line("training", training, "loss")]
    charts |= _both_phases(scope, metrics, "metrics", "Metric", optimizers)
    charts |= {"Loss scale": [Line("training", training, "loss_scale")], TITLES["seconds"]: timing}
    width = training.series.width
    title, lines = next(iter(charts.items()))
    # The list of samples stands right below the first row, which has the loss.
    filled = [(name, own) for name, own in charts.items() if any(line.stretches for line in own)]
    curves.draw_all(dict(filled[:2]), scope.axis, scope.look, {title: bumps.marks(lines[0], scope)})
    bumps.show_samples(scope)
    curves.draw_all(dict(filled[2:]), scope.axis, scope.look)
    if not filled:
        markup.notice("Nothing was recorded in these steps.")
    elif width > 1 and (scope.window.last - scope.window.first) / width < scope.window.most / 4:
        markup.notice(
            f"These steps were downsampled to save disk space. Each point stands for up to {width:,} steps, "
            "and its band keeps their extremes."
        )


def show_inputs(scope: Scope) -> None:
    charts = _both_phases(scope, scope.read("inputs"), "inputs", "Field")
    charts["Model output"] = [Line("training", scope.read("curves"), "output")]
    markup.title("", "Each band reaches from the minimum to the maximum of the batch. The line is the mean.")
    if not curves.draw_all(charts, scope.axis, scope.look):
        markup.notice("No batch was recorded in these steps.")


def show_ranks(scope: Scope) -> None:
    numbers = [rank.rank for rank in scope.detail.ranks]
    if len(numbers) > MOST_CHARTS:
        # Only the first are overlaid, and a rank where something began must be among them.
        numbers.sort(key=lambda rank: all(incident.rank != rank for incident in scope.detail.incidents))
    ranks = {f"rank {rank}": rank for rank in numbers}
    found = {label: scope.read("curves", rank=ranks[label]) for label in choose("Ranks", list(ranks))}
    titles = {name: title for name, title in TITLES.items() if name != "learning_rate"}
    titles["data_seconds"] = "Seconds waiting for data"
    if any("update_loss" in read.series.names for read in found.values()):
        titles |= {name: f"{TITLES[name]} of each update" for name in ("loss", "gradient_norm")}
    charts = {
        title: [Line(label, read, read.per_update(name)) for label, read in found.items()]
        for name, title in titles.items()
    }
    markup.show("run.html", "ranks", scope.detail)
    curves.draw_all(charts, scope.axis, scope.look)


def _both_phases(
    scope: Scope, training: Readings, topic: Topic, noun: str, drawn: Sequence[str] = ()
) -> dict[str, list[Line]]:
    evaluation = scope.read(topic, phase="eval")
    names = [name for name in dict.fromkeys(training.series.names + evaluation.series.names) if name not in drawn]

    def lines(name: str) -> list[Line]:
        # Whatever is logged between two steps is stored as validation, also an epoch's training score.
        if topic == "metrics" and name not in training.series.names:
            return [Line(name, evaluation, name)]
        return [Line("training", training, name), Line(VALIDATION, evaluation, name)]

    return {f"{noun} {name}": lines(name) for name in choose(f"{noun}s", names)}
