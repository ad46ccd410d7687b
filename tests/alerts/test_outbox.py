"""From a stored incident to a receiver: routing, retries, storms and changes to alerts.toml."""

import contextlib
import itertools
import logging
import time

import msgspec
import pytest
from standardwebhooks import Webhook

from stepwatch.daemon import alerts as dispatching
from stepwatch.daemon.alerts import Alerts, rate_limit
from stepwatch.daemon.alerts.messages import Alert, messages
from stepwatch.daemon.alerts.outbox import Outbox
from stepwatch.daemon.alerts.protocols import SERVICES, Generic
from stepwatch.daemon.storage.store import Store
from stepwatch.home.paths import Home, Launch
from stepwatch.schema.records import Action
from support.alerting import CHATS, TAKEN, a_run, an_envelope, an_incident, configure, texts
from support.receiver import Receiver, Reply
from support.workspace import wait_for


class Desk:
    """The daemon's store and alerts, in this process."""

    def __init__(self):
        self.home = Home.current().prepare()
        self.store = Store(self.home.database)
        self.alerts = None

    def start(self, webhook=None):
        self.stop()
        self.alerts = Alerts(self.home, self.store, webhook)
        self.alerts.start()

    def stop(self):
        if self.alerts:
            self.alerts.finish()

    def tell(self, run, *incidents):
        self.store.add(an_envelope(run, *incidents), [self.alerts])

    def fault(self, run=None, **fields):
        run = run or a_run()
        self.tell(run, incident := an_incident(run, **fields))
        return incident

    def settle(self):
        wait_for(lambda: not self.alerts.waiting())

    def fates(self, incident):
        return Outbox(self.store).deliveries(incident.id)

    def launch(self, run, webhook):
        self.home.save_launch(run.id, Launch(command=None, directory="", environment={}, webhook=webhook))


@pytest.fixture
def desk(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(dispatching, "ROUND_SECONDS", 0.02)
    made = Desk()
    with contextlib.closing(made.store):
        made.start()
        yield made
        made.stop()
    logged = caplog.get_records("call")
    assert not [record for record in logged if record.exc_info or "s3cr3t" in record.getMessage()]


def ids_at(receiver, suffix=""):
    bodies = [request.body for request in receiver.requests if request.path.endswith(suffix)]
    return [told["id"] for body in bodies for told in (body, *body["others"])]


def test_filters_choose_who_hears(desk, receiver):
    configure(
        desk.home,
        all={"url": f"{receiver.url}/all"},
        again={"url": f"{receiver.url}/all", "severity": "fault"},
        ada={"url": f"{receiver.url}/ada", "owner": "Ada"},
        pager={"url": f"{receiver.url}/pager", "project": ["seg", "llm"], "severity": "fault"},
    )
    warning = desk.fault(a_run(owner="ada", project="seg"), severity="warning").id
    fault = desk.fault(a_run(owner="bo", project="llm")).id
    unlabelled = desk.fault(a_run()).id
    desk.settle()
    assert sorted(ids_at(receiver, "/all")) == sorted([warning, fault, unlabelled])
    assert (ids_at(receiver, "/ada"), ids_at(receiver, "/pager")) == ([warning], [fault])


def test_a_runs_webhook_hears_only_of_that_run(desk, receiver, monkeypatch):
    monkeypatch.setenv("STEPWATCH_WEBHOOK", f"{receiver.url}/own")
    monkeypatch.setenv("STEPWATCH_DAEMON_WEBHOOK", f"{receiver.url}/all")
    monkeypatch.setenv("STEPWATCH_PUBLIC_URL", "https://lab.example/sw/")
    desk.launch(mine := a_run(), f"{receiver.url}/own")
    own, other = desk.fault(mine).id, desk.fault().id
    desk.settle()
    assert (ids_at(receiver, "/own"), ids_at(receiver, "/all")) == ([own], [own, other])
    assert receiver.received[0]["link"] == f"https://lab.example/sw/incident?id={own}"


def test_a_retry_keeps_its_id_and_is_signed_with_the_homes_secret(desk, receiver):
    receiver.statuses = [500]
    desk.start(receiver.url)
    incident = desk.fault()
    desk.settle()
    verifier = Webhook((desk.home.root / "alerts.secret").read_text().strip())
    assert [verifier.verify(r.data, r.headers)["id"] for r in receiver.requests] == [incident.id] * 2
    first, second = receiver.requests
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert second.time - first.time >= 0.8


def test_an_incident_is_told_once_however_often_it_is_updated(desk, receiver):
    desk.start(receiver.url)
    incident = desk.fault(run := a_run(), rule="divergence", severity="warning")
    desk.tell(run, incident)
    desk.tell(run, msgspec.structs.replace(incident, revision=1, resolved_at=90))
    desk.settle()
    assert ids_at(receiver) == [incident.id]


def test_retry_after_outlasts_a_restart_and_holds_newer_alerts_too(desk, receiver):
    receiver.statuses = [Reply(429, headers={"Retry-After": "2"})]
    desk.start(receiver.url)
    first = desk.fault()
    wait_for(lambda: desk.fates(first)[0].attempts)
    desk.start(receiver.url)
    second = desk.fault()
    desk.settle()
    assert [body["id"] for body in receiver.received] == [first.id, second.id]
    assert receiver.requests[1].time - receiver.requests[0].time >= 2


def test_a_hanging_destination_holds_up_no_other(desk, receiver):
    with Receiver() as slow:
        slow.answering.clear()
        configure(desk.home, slow={"url": slow.url}, quick={"url": receiver.url})
        first = desk.fault()
        wait_for(lambda: slow.requests)
        desk.fault()
        wait_for(lambda: len(receiver.received) == 2)
        assert (slow.attempts, desk.fates(first)[0].attempts) == (1, 0)
        slow.answering.set()
        desk.settle()


def test_an_alert_that_the_receiver_chokes_on_holds_up_no_other(desk, receiver, monkeypatch):
    monkeypatch.setattr(rate_limit, "back_off", lambda attempts: 3600)
    receiver.statuses = [500]
    desk.start(receiver.url)
    first = desk.fault()
    wait_for(lambda: desk.fates(first)[0].attempts)
    second = desk.fault()
    desk.settle()
    assert [body["id"] for body in receiver.received] == [second.id, first.id]


def test_a_late_failure_at_the_old_url_does_not_undo_a_delivery(desk, receiver):
    with Receiver() as old:
        old.statuses = [404]
        old.answering.clear()
        configure(desk.home, lab={"url": old.url})
        incident = desk.fault()
        wait_for(lambda: old.requests)
        configure(desk.home, lab={"url": receiver.url})
        desk.settle()
        old.answering.set()
        wait_for(lambda: desk.alerts.attempts()["lab", "failed"])
    assert [(fate.outcome, fate.failure) for fate in desk.fates(incident)] == [("delivered", None)]


def test_a_deleted_webhook_is_left_alone(desk, receiver):
    receiver.statuses = [410]
    desk.start(receiver.url)
    incidents = [desk.fault(), desk.fault()]
    desk.settle()
    assert ([desk.fates(incident)[0].failure for incident in incidents], receiver.attempts) == (["HTTP 410"] * 2, 1)


def test_a_destination_that_never_recovers_is_given_up(desk, receiver, monkeypatch):
    monkeypatch.setattr(rate_limit, "back_off", lambda attempts: 0)
    monkeypatch.setattr(rate_limit, "GIVE_UP_SECONDS", -1)
    receiver.usual = Reply(503)
    desk.start(receiver.url)
    incident = desk.fault()
    desk.settle()
    (fate,) = desk.fates(incident)
    assert (fate.outcome, fate.failure, fate.attempts) == ("failed", "HTTP 503", rate_limit.FEWEST_ATTEMPTS)


def test_a_storm_is_one_message_that_leads_with_a_fault(desk, receiver):
    receiver.usual = TAKEN["dingtalk"]
    configure(desk.home, lab={"url": receiver.url, "service": "dingtalk"})
    run = a_run()
    warnings = [an_incident(run, rule="divergence", severity="warning") for _ in range(199)]
    desk.tell(run, *warnings, an_incident(run))
    desk.settle()
    (body,) = receiver.received
    assert body["text"]["content"].startswith("stepwatch: fault[index-out-of-range] in unet (and 199 more)")
    assert "199 divergence" in body["text"]["content"]


def test_a_program_hears_of_every_incident_in_a_storm(desk, receiver, monkeypatch):
    monkeypatch.setattr(Generic, "burst", 10)
    desk.start(receiver.url)
    run = a_run()
    desk.tell(run, *(storm := [an_incident(run) for _ in range(100)]))
    desk.settle()
    assert (ids_at(receiver), receiver.attempts) == ([incident.id for incident in storm], 4)


@pytest.mark.parametrize("service", CHATS)
def test_the_pace_is_within_every_services_limit(service):
    pace, sent = rate_limit.TokenBucket(SERVICES[service]), []
    for now in (tick / 20 for tick in range(20 * 300)):
        if pace.allowance(now) > 0:
            pace.spend(now, 0)
            sent.append(now)
    assert sent[:2] == [0, 0.05]
    assert max(later - earlier for earlier, later in itertools.pairwise(sent)) < 11
    for seconds, most in ((1, 4), (60, 10)):
        assert max(sum(start <= moment < start + seconds for moment in sent) for start in sent) <= most


def test_a_stall_that_ends_gets_an_all_clear_after_its_alert(desk, receiver):
    receiver.usual, receiver.statuses = TAKEN["slack"], [500]
    configure(desk.home, lab=(lab := {"url": receiver.url, "service": "slack"}))
    stall = desk.fault(run := a_run(), rule="stalled")
    configure(desk.home, lab=lab, newcomer={"url": f"{receiver.url}/new"})
    for _ in range(2):
        desk.tell(run, msgspec.structs.replace(stall, revision=1, resolved_at=53))
    desk.settle()
    titles = [body["text"] for body in receiver.received]
    assert titles == ["stepwatch: fault[stalled] in unet", "stepwatch: all clear, unet is running again"]
    assert [(fate.destination, fate.all_clear) for fate in desk.fates(stall)] == [("lab", False), ("lab", True)]


def test_a_silence_that_a_bad_ending_explains_gets_no_all_clear(desk, receiver):
    desk.start(receiver.url)
    silence = desk.fault(run := a_run(), rule="killed", presumed=True)
    desk.tell(run, msgspec.structs.replace(silence, revision=1, resolved_at=53, superseded=True))
    desk.settle()
    assert [fate.all_clear for fate in desk.fates(silence)] == [False]


def test_an_alert_that_comes_late_says_so(desk, receiver):
    configure(desk.home, chat={"url": f"{receiver.url}/chat", "service": "teams"}, json={"url": receiver.url})
    for age in (3 * 3600, 0, -3600):
        desk.fault(time=time.time() - age)
    desk.settle()
    lateness = [body["late_seconds"] for body in receiver.received if "id" in body]
    assert lateness == [pytest.approx(3 * 3600, abs=300), None, None]
    assert [text for text in texts(receiver.received) if "late:" in text] == ["late: this happened 3 h ago"]


def test_a_broken_file_loses_nothing(desk, receiver, caplog):
    configure(desk.home, old=(old := {"url": f"{receiver.url}/old"}))
    wait_for(lambda: desk.alerts.configuration.destinations)
    (desk.home.root / "alerts.toml").write_text(f"[destinations.new]\nurl = {receiver.url}")
    first = desk.fault()
    wait_for(lambda: ids_at(receiver, "/old") and desk.alerts.waiting() == 1)
    desk.start()
    second = desk.fault()
    assert "held until" in desk.fates(second)[0].failure
    wait_for(lambda: "alerts.toml is not valid TOML" in caplog.text)
    configure(desk.home, old=old, new={"url": f"{receiver.url}/new"})
    desk.settle()
    assert ids_at(receiver, "/old") == ids_at(receiver, "/new") == [first.id, second.id]


def test_a_file_that_is_empty_while_it_is_saved_loses_nothing(desk, receiver, monkeypatch):
    monkeypatch.setattr(dispatching, "SAVING_SECONDS", 3600)
    configure(desk.home, lab={"url": receiver.url})
    wait_for(lambda: desk.alerts.configuration.destinations)
    (desk.home.root / "alerts.toml").write_text("")
    incident = desk.fault()
    desk.settle()
    assert ids_at(receiver) == [incident.id]
    monkeypatch.setattr(dispatching, "SAVING_SECONDS", 0)
    assert desk.fates(desk.fault()) == []


def test_waiting_alerts_follow_a_corrected_url_and_go_with_a_removed_one(desk, receiver, monkeypatch):
    monkeypatch.setattr(rate_limit, "back_off", lambda attempts: 3600)
    monkeypatch.setattr(dispatching, "ABSENT_SECONDS", 0)
    receiver.statuses = [502, 502]
    configure(desk.home, kept={"url": f"{receiver.url}/typo"}, removed={"url": receiver.url})
    incident = desk.fault()
    wait_for(lambda: all(fate.attempts for fate in desk.fates(incident)))
    configure(desk.home, kept={"url": f"{receiver.url}/right"})
    desk.settle()
    assert ids_at(receiver, "/right") == [incident.id]
    assert [fate.failure for fate in desk.fates(incident)] == [None, "the destination was removed from alerts.toml"]


def test_a_rollback_and_giving_up_are_each_told_once(desk, receiver):
    desk.start(receiver.url)
    run, actions = a_run(), []
    incident = desk.fault(run)
    for step, kind in enumerate(["dropped", "rolled back", "rolled back", "gave up"], 60):
        actions = [*actions, Action(step, kind, f"{kind} something")]
        desk.tell(run, msgspec.structs.replace(incident, actions=actions, revision=step))
    desk.settle()
    told = [each["type"] for body in receiver.received for each in (body, *body["others"])]
    assert told == ["incident.opened", "incident.rolled_back", "incident.gave_up"]
    message = next(messages([Alert("incident.gave_up", msgspec.structs.replace(incident, actions=actions), run, None)]))
    assert message.title == "stepwatch: recover gave up in unet"
    assert message.lines[0] == "at step 63, recover gave up something"
