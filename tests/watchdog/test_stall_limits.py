"""How long a process may be quiet, and what its stack says of it."""

import textwrap
import threading

import pytest

from stepwatch.probe.heartbeat.stacks import all_stacks, loops_here
from stepwatch.schema.vitals import Frame
from stepwatch.watchdog import cgroups, stacks
from stepwatch.watchdog.stall_limits import Observation, StallDetector
from stepwatch.watchdog.status_dir import Pace


def seconds_until_stalled(detector=None, step=50, region="step", **seen):
    detector = detector or StallDetector(Pace())
    detector.observe(1, Observation(step, progressed=True))
    for second in range(1, 20_000):
        detector.observe(1, Observation(step, region=region, **seen))
        if detector.activity == "stalled":
            return second
    return None


def after_a_pause(seconds, step=50, **seen):
    detector = StallDetector(Pace())
    detector.observe(1, Observation(step, progressed=True))
    for _ in range(seconds - 1):
        detector.observe(1, Observation(step, **{"region": "step"} | seen))
    return detector


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({}, 61),
        ({"busy": True}, 601),
        ({"region": "epoch"}, 301),
        ({"step": 1}, 301),
        ({"region": "epoch", "busy": True}, None),
        ({"step": 1, "busy": True}, None),
        ({"region": "outside"}, None),
        ({"region": None}, None),
        ({"paused": True}, None),
    ],
)
def test_the_least_limit_depends_on_where_it_stands_and_whether_it_works(seen, expected):
    assert seconds_until_stalled(**seen) == expected


@pytest.mark.parametrize(
    ("pause", "expected"),
    [
        ({"seconds": 40}, 401),
        ({"seconds": 900, "region": "epoch", "busy": True}, 9001),
        ({"seconds": 500}, 1001),
        ({"seconds": 900, "paused": True}, 61),
        ({"seconds": 900, "region": "outside"}, 61),
        ({"seconds": 200, "step": 1}, 61),
    ],
    ids=["a checkpoint", "a validation", "a stall", "a breakpoint", "another job", "a compilation"],
)
def test_the_limit_follows_the_runs_own_pauses(pause, expected):
    assert seconds_until_stalled(after_a_pause(**pause)) == expected


SCRIPT = """
    def step():
        backward()
    epoch = 0
    while epoch < 1:
        epoch += 1
        at("epoch")
        for batch in range(2):
            try:
                step()
            except ValueError:
                pass
            if batch:
                at("step")
                continue
        sleep = at
        sleep("outside")
    try:
        at("outside")
    except ValueError:
        pass
    while batch:
        batch = at("outside")
"""


def test_a_line_is_placed_by_the_loops_around_the_backward_pass(tmp_path):
    path, loops, places = tmp_path / "训练.py", set(), []
    path.write_text(textwrap.dedent(SCRIPT))

    def at(expected):
        frames = all_stacks(threading.get_ident())[0].frames
        places.append((expected, [frame for frame in frames if frame.file == str(path)]))

    names = {"at": at, "backward": lambda: loops.update(loops_here())}
    exec(compile(path.read_text(), str(path), "exec"), names)
    assert len(places) == 5
    assert [stacks.region(frames, list(loops)) for _, frames in places] == [expected for expected, _ in places]


def test_faulthandlers_text_is_read_with_its_escapes():
    dump = (
        'Thread 0x0a (most recent call first):\n  File "/u/\\u8bad.py", line 3 in wait\n\n'
        'Thread 0x0c (most recent call first):\n  File "/x/stepwatch/probe/heartbeat/writer.py", line 1 in _work\n\n'
        'Current thread 0x0b (most recent call first):\n  File "C:\\u\\a.py", line 7 in <module>\n  ...\n'
    )
    found = stacks.from_dump(dump, training_thread=10, current_first=True)
    assert [(stack.thread, stack.frames) for stack in found] == [
        ("0xb", [Frame("C:\\u\\a.py", 7, "<module>")]),
        ("training", [Frame("/u/训.py", 3, "wait")]),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/7/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.events": "oom 9\noom_kill 4\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/memory.max": "5000",
            "sys/fs/cgroup/job/cpu.max": "50000 100000",
        },
        {
            "proc/7/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 4\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_limits_come_from_the_cgroup_or_one_above_it(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.memory_limit(7, tmp_path), cgroups.cores_limit(7, tmp_path)) == (5000, 0.5)
    assert cgroups.oom_kills(cgroups.oom_counter(7, tmp_path)) == 4
