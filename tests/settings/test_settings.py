import pytest

from stepwatch import StepwatchError, watch
from stepwatch.settings import changed, load_choices, load_settings

CONFIG = 'name = "试验 1"\non_fault = "stop"\nbatch_memory_mb = 8\n'


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "stepwatch.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(config, encoding, newline):
    config.write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    settings = load_settings()
    assert (settings.name, settings.on_fault, settings.batch_memory_mb) == ("试验 1", "stop", 8)


def test_arguments_beat_the_environment_which_beats_the_file(config, monkeypatch):
    config.write_text(CONFIG, encoding="utf-8")
    monkeypatch.setenv("STEPWATCH_ON_FAULT", "skip")
    monkeypatch.setenv("STEPWATCH_NAME", "2024")
    assert (load_settings(on_fault=None).on_fault, load_settings().name) == ("skip", "2024")
    assert load_settings(on_fault="report").on_fault == "report"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'on_falt = "stop"', "did you mean on_fault"),
        (b'capture = "index"', "must be one of full, indices, none"),
        (b"batch_memory_mb = -1", "batch_memory_mb cannot be -1"),
        (b'[rules]\ndivergense = "off"', "did you mean divergence"),
        (b"[rules]\ndivergence = false", "must be written as rule=off"),
        (b"[valid]\nimage = [1, 0]", "lower end first"),
        (b'[valid]\nimage = "0..1"', "write the range of image as two numbers"),
        (b'[valid]\ncapture = "none"', "holds the setting capture; move that line"),
        (b"[valid]\ntargets.boxes = [1, 0]", "the range of targets.boxes must give"),
        (b"name = ", "not valid TOML"),
        ('name = "试验"'.encode("gbk"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(config, content, words):
    config.write_bytes(content)
    with pytest.raises(StepwatchError, match=words):
        load_settings()


def test_tables_merge_and_pass_through_the_environment(config, monkeypatch):
    config.write_text('[valid]\n"a.b" = [-1, inf]\n[rules]\ndivergence = 2')
    choices = load_choices(valid="0=0..1.5", rules="label-shift=off", name="ours")
    settings = choices.settings()
    assert settings.valid == {"a.b": (-1, float("inf")), "0": (0, 1.5)}
    assert settings.rules == {"divergence": 2, "label-shift": "off"}
    config.unlink()
    for name, value in choices.as_environment("the default").items():
        monkeypatch.setenv(name, value)
    assert load_settings() == settings


@pytest.mark.parametrize(
    ("launching", "flags", "working", "variable", "argument", "capture"),
    [
        (None, None, "none", None, None, "none"),
        ("indices", None, None, None, None, "indices"),
        ("full", None, "indices", None, None, "indices"),
        ("none", None, "full", None, None, "none"),
        ("none", None, "none", "indices", None, "indices"),
        ("none", "full", "none", None, None, "full"),
        (None, "none", None, "full", None, "none"),
        (None, "indices", None, None, "full", "indices"),
        ("none", None, None, None, "full", "full"),
    ],
)
def test_only_a_stronger_source_loosens_capture(
    config, monkeypatch, launching, flags, working, variable, argument, capture
):
    config.write_text(f'capture = "{launching}"' if launching else "")
    for name, value in load_choices(capture=flags).as_environment("job").items():
        monkeypatch.setenv(name, value)
    config.write_text(f'capture = "{working}"' if working else "")
    monkeypatch.setenv("STEPWATCH_CAPTURE", variable or "")
    assert load_settings(capture=argument).capture == changed(load_settings(), capture=argument).capture == capture


def test_a_broken_file_does_not_stop_a_script_but_a_bad_argument_does(config, capsys, tmp_path):
    config.write_text('capture = "nothing"')
    with watch() as run:
        run.log(a=1)
    assert "this run is not watched" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()
    with pytest.raises(StepwatchError, match="on_fault must be one of"):
        watch(on_fault="halt")
