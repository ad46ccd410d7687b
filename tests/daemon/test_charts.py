"""Charts of many layers, whose summaries are large."""

from contextlib import closing

from stepwatch.daemon.storage import charts, rollups
from stepwatch.daemon.storage.histograms import merge_histograms
from stepwatch.daemon.storage.store import Store
from stepwatch.schema.records import Envelope, Labels, Layer
from stepwatch.schema.summaries import Window
from support.records import a_run, a_step


def test_many_layers_get_fewer_stretches_and_keep_their_order_and_spikes(monkeypatch):
    run, names = a_run(), [f"layer {9 - n}" for n in range(10)]
    steps = [a_step(n, loss=1.0, layers={name: Layer(None, 1.0) for name in names}) for n in range(2000)]
    steps[777].layers["layer 3"].gradient_norm = 50.0
    steps[1999].layers["late"] = Layer(None, 2.0)
    with closing(Store(None)) as store:
        store.add(Envelope(run=run, process=run.id, steps=steps[:1500]))
        store.add(Envelope(run=run, process=run.id, steps=steps[1500:1999]))
        store.add(Envelope(run=run, process=run.id, steps=steps[1999:]))
        for readings, stretches in ((5500, 500), (1400, 125), (1, 63)):
            monkeypatch.setattr(charts, "MOST_READINGS", readings)
            series = store.series(run.id, "gradients", Window())
            assert (len(series.stretches), series.names) == (stretches, [*names, "late"])
            ((stretch, name),) = [(s, name) for s in series.stretches for name in names if s.values[name].max > 1]
            assert (name, stretch.first <= 777 <= stretch.last) == ("layer 3", True)


def test_many_classes_get_fewer_stretches_and_large_summaries_lose_nothing(monkeypatch):
    monkeypatch.setattr(rollups, "BYTES_PASSED_ON", 1)
    run, steps = a_run(), [a_step(n, labels=Labels("classes", [n % 1000], [2], classes=1000)) for n in range(4000)]
    with closing(Store(None)) as store:
        store.add(Envelope(run=run, process=run.id, steps=steps))
        for most, stretches in ((500, 63), (2, 2)):
            history = store.labels(run.id, Window(most=most))
            assert len(history.stretches) == stretches
            assert merge_histograms(history.stretches).counts == dict.fromkeys(range(1000), 8)
