"""What a witness makes of a box, on a clock that the test turns."""

import os

from stepwatch.deaths import autopsy, system
from stepwatch.deaths.box import Box, Status
from stepwatch.home import Home, Launch
from stepwatch.records import Run
from stepwatch.vitals import Frame, Stack

RUN = Run(id="abcdef", name="a run", host="here", started=0)


def box_at(home, frame, **facts):
    stacks = [Stack(thread="training", frames=[frame, Frame("/x/torch/optim/sgd.py", 1, "step")])]
    pid = os.getpid()
    return Box.create(
        home, Status(run=RUN, process=RUN.id, pid=pid, born=system.birth(pid), time=1, stacks=stacks, **facts)
    )


def test_a_death_shows_the_source_without_the_runs_webhook(tmp_path):
    home, script = Home(tmp_path).prepare(), tmp_path / "train.py"
    script.write_text('URL = "https://a.example/s3cr3t"\ntrain()\n')
    home.save_launch(RUN.id, Launch(command=None, directory="", environment={}, webhook="https://a.example/s3cr3t"))
    box = box_at(home, Frame(str(script), 2, "<module>"))
    assert autopsy.examine(box, box.status()).scene.context == ['URL = "REDACTED"', "train()"]
