"""What the import rules in pyproject.toml cannot say."""

import ast
from pathlib import Path

import stepwatch

PACKAGE = Path(stepwatch.__file__).parent
PROBE = PACKAGE / "probe"


def nodes_in(*folders):
    for path in (path for folder in folders for path in (PROBE / folder).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield f"{path.parent.name}/{path.name}", node


def assigned_fields(*folders):
    stores = (
        (file, n) for file, n in nodes_in(*folders) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    )
    return {(file, ast.unparse(node.value)) for file, node in stores if ast.unparse(node.value) != "self"}


def test_the_core_assigns_no_field_but_its_own():
    thread_locals = {("hooks/compiler.py", "here"), ("hooks/threads.py", "self.here")}
    assert assigned_fields("core", "hooks") == thread_locals


def test_only_the_tracker_and_a_step_itself_assign_a_steps_fields():
    writers = assigned_fields(*(folder.name for folder in PROBE.iterdir() if folder.is_dir()))
    assert {file for file, owner in writers if owner.endswith("step")} == {"loop/tracker.py"}


def test_one_module_waits_for_the_device():
    folders = ("hooks", "core", "loop", "step", "stats", "sampling", "capture")
    waits = [file for file, n in nodes_in(*folders) if isinstance(n, ast.Attribute) and n.attr == "synchronize"]
    assert waits == ["stats/transfers.py"]


def test_few_modules_lie_outside_a_folder():
    assert max(len([*folder.glob("*.py")]) for folder in (PACKAGE, PROBE)) <= 6
