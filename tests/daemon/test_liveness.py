"""What the daemon concludes from heartbeats and watchdogs' reports, on a clock that the test turns."""

import subprocess
import sys

import msgspec
import pytest

from stepwatch.daemon import queries
from stepwatch.daemon.alerts.messages import Alert, messages
from stepwatch.daemon.liveness import LivenessMonitor
from stepwatch.daemon.storage.store import Store
from stepwatch.home.paths import Home
from stepwatch.rules.process import killed
from stepwatch.schema import wire
from stepwatch.schema.records import Envelope, Run
from stepwatch.schema.vitals import Checkup, Ending, Frame, GpuError, Position, Scene, Vitals
from stepwatch.system import processes
from stepwatch.text.explanation import explain
from stepwatch.watchdog import status_dir
from stepwatch.watchdog.status_dir import Status, StatusDir

RUN = "abcdef"


class Lab:
    def __init__(self, home):
        self.home, self.store, self.now = home, Store(None), 1000.0
        self.liveness = LivenessMonitor(home, self.store, lambda: self.now)
        self.wait(0.5)

    def restart(self):
        self.liveness.close()
        self.liveness = LivenessMonitor(self.home, self.store, lambda: self.now)

    def wait(self, seconds):
        for _ in range(int(2 * seconds)):
            self.now += 0.5
            for envelope in self.liveness.check():
                self.store.add(envelope, [self.liveness])

    def hear(
        self,
        rank=0,
        ranks=1,
        attempt=0,
        step=7,
        run=RUN,
        ending=None,
        died=None,
        activity=None,
        memory=None,
        host="node",
        **checkup,
    ):
        self.now += 0.01
        vitals = Vitals(
            pid=1,
            time=self.now,
            world_size=ranks,
            position=Position(time=900 + step, stage="computing", step=step, samples=[rank], memory=memory),
            memory_limit=25 * 10**9,
            ending=ending and Ending(**{"time": died or self.now} | ending),
            checkup=activity and Checkup(time=self.now, activity=activity, **checkup),
        )
        told = Run(id=run, name="a run", host=host, started=self.now, attempt=attempt)
        self.store.add(Envelope(run=told, process=f"{attempt}0000{rank}", rank=rank, vitals=vitals), [self.liveness])

    @property
    def found(self):
        """The status, and the incidents that are still open."""
        incidents = [(i.rule, i.rank) for i in self.store.incidents() if i.resolved_at is None]
        return self.store.run(RUN).status, incidents


@pytest.fixture
def lab(tmp_path):
    made = Lab(Home(tmp_path))
    yield made
    made.liveness.close()
    made.store.close()


KILLED, FAILED, PREEMPTED = ({"outcome": outcome} for outcome in ("killed", "failed", "preempted"))


def test_silence_is_a_death_and_is_taken_back_when_the_network_heals(lab):
    lab.hear()
    lab.wait(110)
    lab.hear()
    lab.wait(110)
    assert (lab.found, lab.liveness.is_waiting()) == (("running", []), True)
    lab.wait(15)
    assert (lab.found, lab.liveness.is_waiting()) == (("killed", [("killed", 0)]), False)
    lab.hear(step=99)
    lab.wait(1)
    assert (lab.found, lab.store.incidents()[0].resolved_at) == (("running", []), 99)
    assert not lab.store.incidents()[0].superseded
    lab.wait(125)
    assert (lab.found, len(lab.store.incidents())) == (("killed", [("killed", 0)]), 2)


@pytest.mark.parametrize(("ending", "ranks"), [(KILLED, 1), (KILLED, 2), (FAILED, 1), (PREEMPTED, 1)])
def test_late_news_of_a_bad_end_takes_the_place_of_a_silence(lab, ending, ranks):
    lab.hear(0, ranks)
    lab.wait(125)
    lab.hear(0, ranks, ending=ending)
    lab.wait(10)
    assert lab.found == (ending["outcome"], [("killed", 0)] * (ending is KILLED))
    assert (lab.store.incidents()[0].superseded, lab.liveness.is_waiting()) == (True, False)
    counts = queries.runs(lab.store)[0].faults, queries.run_detail(lab.store, RUN).verdict.run.faults
    assert counts == (ending is KILLED, ending is KILLED)
    assert queries.verdicts(lab.store)[0].label == {"killed": "killed", "failed": "faulted"}.get(
        ending["outcome"], "preempted"
    )


def test_ranks_that_are_only_silent_are_not_said_to_have_died(lab):
    for rank in range(3):
        lab.hear(rank, 3)
    lab.wait(125)
    text = explain(lab.store.incidents()[0])
    assert "heartbeats from ranks 1, 2 have stopped" in text and "died too" not in text


def test_a_silence_is_not_stated_as_a_death_whatever_its_advice_says(lab, monkeypatch):
    monkeypatch.setattr(killed, "SILENCE", "other words")
    lab.hear()
    lab.wait(125)
    (verdict,) = queries.verdicts(lab.store)
    assert (verdict.state, verdict.label) == ("killed", "killed?")
    assert "not confirmed" in explain(verdict.finding)
    assert "not confirmed" in next(messages([Alert("incident.opened", verdict.finding, verdict.run, None)])).title
    lab.hear(ending={"outcome": "finished"})
    lab.wait(10)
    assert lab.found == ("finished", [])


def test_a_silence_stored_before_it_had_a_field_is_taken_back_too(lab):
    lab.store.close()
    lab.store = Store(lab.home.database)
    lab.restart()
    lab.hear()
    lab.wait(185)
    fields = msgspec.to_builtins(lab.store.incidents()[0])
    del fields["presumed"]
    fields["fix"] = "check the host and its network; if the run is alive after all, this incident resolves by itself"
    with lab.store.transaction() as db:
        db.execute("UPDATE incidents SET record = ?", (msgspec.msgpack.encode(fields),))
    lab.store.close()
    lab.store = Store(lab.home.database)
    lab.restart()
    lab.hear(step=99)
    lab.wait(2)
    assert (lab.found, lab.store.incidents()[0].resolved_at) == (("running", []), 99)


@pytest.mark.parametrize("restarts", [False, True], ids=["asleep", "down"])
def test_time_in_which_the_daemon_could_not_listen_does_not_count(lab, restarts):
    lab.hear()
    lab.now += 86400
    if restarts:
        lab.restart()
    lab.wait(100)
    assert lab.found == ("running", [])
    lab.wait(100)
    assert lab.found == ("killed", [("killed", 0)])


def test_time_in_which_the_disk_was_full_does_not_count(lab):
    lab.hear()
    lab.wait(100)
    lab.liveness.note_refused(Envelope(run=Run(id="fedcba", name="other", host="node", started=0), process=RUN))
    lab.wait(100)
    assert lab.found == ("running", [])
    lab.wait(25)
    assert lab.found == ("killed", [("killed", 0)])


def test_the_labels_that_a_script_chose_outlast_its_supervisor_s(lab):
    def tell(process, label):
        run = Run(id=RUN, name=label, owner=label, project=label, host="node", started=0)
        vitals = Vitals(pid=1, time=lab.now, supervisor=label == "outer")
        lab.store.add(Envelope(run=run, process=process, vitals=vitals), [lab.liveness])

    for process, label in (("aaaaaa", "outer"), ("bbbbbb", "inner"), ("aaaaaa", "outer")):
        tell(process, label)
    lab.wait(125)
    run = lab.store.run(RUN)
    assert (run.status, run.name, run.owner, run.project) == ("killed", "inner", "inner", "inner")


def test_a_suspended_job_may_be_silent(lab):
    lab.hear(activity="paused")
    lab.wait(600)
    assert lab.found == ("running", [])


def test_a_silent_process_that_left_word_of_sigterm_in_a_shared_home_was_preempted(lab):
    lab.hear()
    folder = lab.home.root / "processes" / f"{RUN}-000000-0123456789ab-e15e00000000"
    folder.mkdir(parents=True)
    StatusDir(folder).note_termination()
    lab.wait(125)
    assert lab.found == ("preempted", [])


def test_a_host_that_goes_down_with_its_ranks_is_one_incident(lab):
    for rank in range(4):
        lab.hear(rank, 4)
        lab.wait(3)
    lab.wait(130)
    assert lab.found == ("killed", [("killed", 0)])


def test_a_requeued_job_resolves_its_death_and_forgets_its_old_processes(lab):
    lab.hear(0, 2)
    lab.hear(1, 2, ending=KILLED)
    lab.wait(2)
    assert lab.found == ("running", [("killed", 1)])
    for _ in range(3):
        lab.hear(attempt=1)
        lab.wait(100)
    assert lab.found == ("running", [])


def test_a_run_that_was_left_for_a_while_is_taken_up_again(lab):
    lab.hear(ending={"outcome": "finished"})
    lab.wait(10)
    assert lab.found == ("finished", [])
    lab.hear(rank=1)
    lab.wait(2)
    assert lab.found == ("running", [])


def test_a_process_that_joins_another_run_is_not_missed_in_the_first(lab):
    lab.hear()
    for _ in range(3):
        lab.hear(run="fedcba")
        lab.wait(100)
    assert lab.found == ("finished", [])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (KILLED, PREEMPTED, ("killed", [("killed", 0)])),
        (KILLED, FAILED, ("killed", [("killed", 0)])),
        (KILLED, KILLED, ("killed", [("killed", 0)])),
        (KILLED, KILLED | {"signal": "SIGSEGV"}, ("killed", [("killed", 1)])),
        (KILLED, {"outcome": "interrupted"}, ("interrupted", [])),
        (FAILED, KILLED, ("failed", [])),
        (FAILED, KILLED | {"signal": "SIGABRT"}, ("failed", [])),
        (PREEMPTED, PREEMPTED, ("preempted", [])),
    ],
)
def test_ranks_that_end_because_another_did_are_not_blamed(lab, first, second, expected):
    lab.hear(1, 2, ending=second, died=995)
    lab.hear(0, 2, ending=first, died=990)
    lab.wait(3)
    assert (lab.found, lab.liveness.is_waiting()) == (expected, False)


@pytest.mark.parametrize(
    ("other", "blamed"),
    [
        ({"activity": "stalled"}, [1]),
        ({"activity": "elsewhere"}, [1]),
        ({"activity": "waiting", "in_collective": True, "step": 6}, [1]),
        ({"activity": "stalled", "in_collective": True, "step": 8}, [0]),
        ({"ending": {"outcome": "finished"}}, [0]),
        ({"activity": "elsewhere", "busy": True}, []),
        ({"activity": "training"}, []),
        ({"activity": "waiting"}, []),
        ({"activity": "paused"}, []),
    ],
)
def test_a_rank_may_wait_as_long_as_another_works(lab, other, blamed):
    lab.hear(1, 2, **other)
    lab.hear(0, 2, activity="stalled", in_collective=True)
    lab.wait(3)
    assert lab.found == ("running", [("stalled", rank) for rank in blamed])


def test_a_stall_outlasts_a_restart_and_resolves_with_progress(lab):
    lab.hear(activity="stalled")
    lab.wait(1)
    lab.restart()
    for activity in ("training", "waiting", "stalled"):
        lab.hear(activity=activity)
        lab.wait(1)
        assert lab.found == ("running", [("stalled", 0)])
    # The process's own heartbeat comes before its watchdog's next report.
    lab.hear(step=8)
    lab.wait(1)
    assert [incident.resolved_at for incident in lab.store.incidents()] == [8]


@pytest.mark.parametrize(
    ("xid", "ending", "is_reported"), [(48, None, True), (31, None, False), (31, FAILED, True), (45, FAILED, False)]
)
def test_an_xid_that_a_neighbour_may_have_caused_counts_only_if_the_run_fails(lab, xid, ending, is_reported):
    lab.hear(activity="training", ending=ending, gpu_errors=[GpuError(time=910, uuid="a", kind="xid", number=xid)])
    lab.wait(3)
    assert lab.found[1] == [("gpu-error", 0)] * is_reported


@pytest.mark.parametrize("signal", [None, "SIGKILL"])
@pytest.mark.parametrize(("memory", "is_blamed"), [(327 * 10**6, False), (24 * 10**9, True), (None, True)])
def test_a_sigkill_far_below_the_limit_is_not_put_down_to_memory(lab, signal, memory, is_blamed):
    lab.hear(memory=memory, ending=KILLED | {"signal": signal})
    lab.wait(10)
    (incident,) = lab.store.incidents()
    assert ("exceeds its memory" in incident.summary, "memory" in incident.fix) == (is_blamed, is_blamed)


@pytest.mark.parametrize(("kills_since", "words"), [(1, "OOM killer"), (0, "most likely of SIGKILL")])
def test_a_local_death_is_told_within_seconds_even_if_the_daemon_was_down_for_it(lab, tmp_path, kills_since, words):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        born = processes.birth(process.pid)
        process.kill()
    counter = tmp_path / "memory.events"
    counter.write_text(f"oom_kill {3 + kills_since}\n")
    run = Run(id=RUN, name="a run", host="here", started=0)
    facts = {"announced": True, "oom_counter": str(counter), "oom_kills": 3}
    StatusDir.create(lab.home, Status(run=run, process=RUN, pid=process.pid, born=born, time=1, **facts))
    lab.wait(2)
    assert lab.found == ("killed", [("killed", 0)])
    assert words in lab.store.incidents()[0].summary


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_what_is_written_on_every_step_stays_off_a_network_home(tmp_path, monkeypatch):
    monkeypatch.setattr(status_dir, "is_on_network", lambda path: True)
    run = Run(id=RUN, name="a run", host="here", started=0)
    made = StatusDir.create(Home(tmp_path), Status(run=run, process=RUN, pid=1, born=0, time=1))
    local = made.status_file.resolve()
    assert (made.status().pid, local.is_relative_to(tmp_path)) == (1, False)
    made.remove()
    assert (local.parent.exists(), made.folder.exists()) == (False, False)


@pytest.mark.parametrize(
    "ending",
    [{"time": float("nan")}, {"time": -1}, {"scene": Scene(stacks=[], site=Frame("x" * 5000, 1, "f"))}],
    ids=["no time", "a negative time", "a long file name"],
)
def test_a_report_that_would_make_an_unreadable_incident_is_refused(ending):
    vitals = Vitals(pid=1, ending=Ending(**{"time": 1} | KILLED | ending))
    envelope = Envelope(run=Run(id=RUN, name="a run", host="node", started=0), process=RUN, vitals=vitals)
    with pytest.raises(wire.BadEnvelope, match=r"vitals\.ending"):
        wire.decode(wire.encode(envelope))


@pytest.mark.parametrize(("hosts", "had_room"), [("abcd", True), ("aaaa", False)])
def test_only_the_ranks_on_its_own_host_share_a_killed_ranks_memory(lab, hosts, had_room):
    for rank, host in enumerate(hosts):
        lab.hear(rank, 4, host=host, memory=6 * 10**9, ending=None if rank else KILLED)
    lab.wait(2)
    assert ("its memory was far below the limit" in lab.store.incidents()[0].summary) == had_room
