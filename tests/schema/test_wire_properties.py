"""Whatever the bytes, an envelope is refused with a reason or stored and read back. Nothing else may happen."""

import json
import logging
from contextlib import closing
from typing import get_args

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.storage import blocks
from stepwatch.daemon.storage.store import Store
from stepwatch.schema import wire
from stepwatch.schema.records import Edge, Envelope, Labels, Layer, Memory, Stats, to_json
from stepwatch.schema.summaries import Topic, Window
from support.mutations import damaged, mutated, seeded
from support.records import a_fault, a_run, a_step

RUN = a_run(id="abcdef", started=1.0)


def full_step(number, value=1.0, name="x", phase="train"):
    stats = Stats("float16", -value, value, value, value)
    return a_step(
        number,
        epoch=number // 9,
        phase=phase,
        loss=value,
        gradient_norm=value,
        loss_scale=value,
        fields={name: stats},
        output=stats,
        labels=Labels("regression" if number % 5 == 0 else "classes", [0.0, value], [20.0, value], 1.0, 3),
        layers={name: Layer(stats, value, value)},
        memory=Memory(5, host_limit=9),
        metrics={name: value},
        edges={name: Edge("float32", value, True)},
        tables={name: (1, 9)},
    )


VALID = Envelope(
    run=RUN, process="abcdef", steps=[full_step(1), full_step(5)], incidents=[a_fault(RUN, id="fedcba")], rules={"x": 2}
)


class Failing(logging.Handler):
    def emit(self, record):
        pytest.fail(self.format(record))


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Packs every few steps, and lets no rule fail quietly."""
    monkeypatch.setattr(blocks, "FEWEST_PACKED", 2)
    monkeypatch.setattr(blocks, "MOST_PACKED", 3)
    monkeypatch.setattr(logging.getLogger("stepwatch"), "handlers", [Failing()])


def store_and_read_back(envelope):
    with closing(Store(None)) as store:
        for _ in range(2):
            to_json(Intake(store, []).accept(envelope))
        run, replies = envelope.run.id, [store.runs(), store.incidents()]
        replies += [store.progress(run, rank) for rank in store.ranks(run)]
        for window in (Window(rank=envelope.rank, most=2), Window(rank=envelope.rank, phase="eval")):
            charts = [store.labels(run, window), *(store.series(run, topic, window) for topic in get_args(Topic))]
            # A chart is sent without spelling out NaN, which would come back as null.
            assert [msgspec.json.decode(msgspec.json.encode(chart), type=type(chart)) for chart in charts] == charts
        json.loads(to_json(replies), parse_constant=pytest.fail)
        stored = sorted(step.sequence for _, steps in store.all_steps(run) for step in steps)
        assert stored == sorted({step.sequence for step in envelope.steps})


def refused_or_stored(decode, data):
    try:
        envelope = decode(data)
    except (wire.BadEnvelope, wire.NewerEnvelope) as refusal:
        assert 0 < len(str(refusal).encode()) < 2000
    else:
        store_and_read_back(envelope)


@seeded(150)
@given(mutated(msgspec.to_builtins(VALID)))
def test_an_envelope_with_odd_values(value):
    refused_or_stored(wire.decode_json, json.dumps(value).encode())


@seeded(150)
@given(damaged(wire.encode(VALID)))
def test_damaged_bytes(data):
    wire.holds_incidents(data)
    refused_or_stored(wire.decode_truncating, data)


@seeded(40)
@given(st.lists(st.tuples(st.floats(), st.sampled_from("xy"), st.sampled_from(["train", "eval"])), max_size=40))
def test_any_numbers_cross_the_wire_unchanged(drawn):
    sent = Envelope(run=RUN, process="abcdef", steps=[full_step(n, *values) for n, values in enumerate(drawn, 1)])
    for received in (wire.decode(wire.encode(sent)), wire.decode_json(to_json(sent))):
        assert to_json(received) == to_json(sent)
    store_and_read_back(sent)


@seeded(40)
@given(st.lists(st.lists(st.integers(0, 40), min_size=1), max_size=8))
def test_deliveries_in_any_order_and_overlap_count_once(deliveries):
    with closing(Store(None)) as store:
        for numbers in deliveries:
            store.add(Envelope(run=RUN, process="abcdef", steps=[a_step(n, loss=1.0) for n in numbers]))
        sent = sorted({number for numbers in deliveries for number in numbers})
        assert [step.step for step in store.latest_steps(RUN.id, "abcdef", 9)] == sent[-9:]
        stretches = store.series(RUN.id, "curves", Window(most=2)).stretches
        assert sum(stretch.values["loss"].count for stretch in stretches) == len(sent)


@pytest.mark.parametrize(
    ("encode", "decode"), [(wire.encode, wire.decode), (to_json, wire.decode_json)], ids=["msgpack", "json"]
)
def test_the_encoders_make_any_text_valid(encode, decode):
    odd = "caf\udce9"
    sent = Envelope(run=a_run(odd), process="abcdef", steps=[full_step(1, float("inf"), odd)])
    received = decode(encode(sent))
    assert (received.run.name, received.steps[0].metrics) == ("caf\\udce9", {"caf\\udce9": float("inf")})
