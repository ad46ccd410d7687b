"""Runs all that needs a GPU, from this checkout: the doctor, the CUDA tests and the benchmark.

It uses the packages of the Python that starts it, and installs nothing, so it needs no network.
Options go to the benchmark.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = {
    **{name: name for name in ("certifi", "filelock", "jinja2", "msgspec", "numpy", "psutil", "pytest", "rich")},
    **{name: name for name in ("safetensors", "starlette", "torch", "typer", "uvicorn", "wrapt")},
    **{"PIL": "pillow", "prometheus_client": "prometheus-client", "pynvml": "nvidia-ml-py"},
}
"""Each module's package. Streamlit is not among them."""


def python_with_the_checkout(folder):
    """The tests set PYTHONPATH for their processes, so the paths go into a file."""
    venv.create(folder, symlinks=os.name == "posix")
    places = {"base": folder, "platbase": folder}
    scheme = "venv" if "venv" in sysconfig.get_scheme_names() else "nt" if os.name == "nt" else "posix_prefix"
    paths = [str(ROOT / "monitor"), *sys.path[1:]]
    Path(sysconfig.get_path("purelib", scheme, places), "checkout.pth").write_text("\n".join(paths), encoding="utf-8")
    return str(Path(sysconfig.get_path("scripts", scheme, places), "python"))


def main():
    if missing := [package for module, package in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"this Python lacks some packages: pip install {' '.join(missing)}")
    in_parallel = ["--numprocesses=6"] if importlib.util.find_spec("xdist") else []
    parts = {
        "the doctor": ["-m", "stepwatch", "doctor"],
        "the CUDA tests": ["-m", "pytest", "-q", "-m", "cuda", *in_parallel, "tests/probe/test_accelerator.py"],
        "the benchmark": ["benchmarks/overhead/on_gpu.py", *sys.argv[1:]],
    }
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        python = python_with_the_checkout(folder)
        for name, arguments in parts.items():
            started = time.monotonic()
            if subprocess.call([python, *arguments], cwd=ROOT):
                failed.append(name)
            print(f"{name} took {time.monotonic() - started:.0f} s", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
