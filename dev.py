"""Sets up a development environment in .venv, and runs something in it. It needs only Python 3.10 or later.

python dev.py demo [options]    the demo, with its dashboard
python dev.py test [options]    the tests; options go to pytest
python dev.py lint              ruff, mypy and the import rules
python dev.py wine [options]    the tests for Windows, under Wine
python dev.py gpu               the doctor, the CUDA tests and the GPU benchmark, with this Python's own packages
python dev.py libraries [names] trains with real libraries, in .venv-libraries (about 7 GB)
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")


def install(extra: str, environment: Path = ENVIRONMENT, pins: str = "--constraint=constraints.txt") -> str:
    """Install the package with one of its extras, unless that has been done before. Returns the Python to use."""
    requirements = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", pins.partition("=")[2]))
    digest = hashlib.sha256(requirements + bytes(ROOT)).hexdigest()
    stamp, programs = environment / f"installed-{extra}", environment / PROGRAMS.name
    python = str(programs / "python")
    if not (stamp.exists() and stamp.read_text(encoding="ascii") == digest):
        print(f"Installing into {environment}; the first time takes a few minutes.", file=sys.stderr)
        if not any(programs.glob("pip*")):
            venv.create(environment, with_pip=True)
        call(python, "-m", "pip", "install", "--quiet", "--no-compile", pins, "--editable", f".[{extra}]")
        stamp.write_text(digest, encoding="ascii")
    return python


def call(*command: str) -> None:
    # Modules are compiled when first imported, which few ever are. The tests' hundreds of processes need that cached.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    if status := subprocess.call(command, cwd=ROOT, env=variables):
        sys.exit(status)


def main(task: str = "", *options: str) -> None:
    if task == "demo":
        install("torch")
        call(PYTHON, "-m", "stepwatch", "demo", *options)
    elif task == "test":
        install("dev")
        # One more than there are cores, since many tests wait for another process or for a timeout.
        workers = min((os.cpu_count() or 1) + 1, 8)
        call(PYTHON, "-m", "pytest", f"--numprocesses={workers}", "--dist=loadgroup", *options)
    elif task == "lint":
        install("dev")
        call(PYTHON, "-m", "ruff", "check", ".")
        call(PYTHON, "-m", "ruff", "format", "--check", ".")
        call(PYTHON, "-m", "mypy")
        call(str(PROGRAMS / "lint-imports"))
    elif task == "wine":
        call(sys.executable, "tests/windows/wine.py", *options)
    elif task == "gpu":
        call(sys.executable, "tests/gpu_day.py", *options)
    elif task == "libraries":
        python = install("torch", ROOT / ".venv-libraries", "--requirement=tests/libraries/requirements.txt")
        call(python, "tests/libraries/run.py", *options)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
