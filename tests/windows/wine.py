"""Installs stepwatch into Windows' Python under Wine, as the README says, and runs this folder's tests there.

It needs Debian's wine and wine64, GNU ld and micromamba. The first run takes minutes.
Other options go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VARIABLES = {
    "WINEDEBUG": "-all",
    # No prompts to install Mono or Gecko. Wine's own C++ runtime crashes after one of torch's exceptions.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d;vcruntime140,vcruntime140_1,msvcp140=n,b",
    # Intel's OpenMP asks for a processor topology that Wine does not give.
    "KMP_AFFINITY": "disabled",
    "OMP_NUM_THREADS": "1",
    "LC_ALL": "C.UTF-8",
}


class Wine:
    def __init__(self, folder):
        self.prefix = folder / "prefix"
        ours = VARIABLES | {"WINEPREFIX": str(self.prefix)}
        self._environment = {name: value for name, value in os.environ.items() if "PYTHON" not in name} | ours

    def run(self, *command):
        """Python under Wine needs a pipe for its output. Wine's services keep that open, so its end is not awaited."""
        relay = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        options = {"stdin": subprocess.DEVNULL, "stdout": relay.stdin, "stderr": relay.stdin}
        with relay.stdin:
            status = subprocess.call(["wine", *map(str, command)], cwd=ROOT, env=self._environment, **options)
        if status:
            sys.exit(status)

    def stop(self):
        subprocess.call(["wineserver", "--kill"], env=self._environment)


def make_prefix(wine):
    wine.run("wineboot", "--init")
    wine.run("winecfg", "-v", "win10")
    # NumPy calls complex functions that Wine's C runtime lacks.
    overrides = r"HKCU\Software\Wine\AppDefaults\python.exe\DllOverrides"
    wine.run("reg", "add", overrides, "/v", "ucrtbase", "/d", "native,builtin", "/f")
    # Wheels that are written in Rust import this library, which Wine 8 lacks.
    library = wine.prefix / "drive_c/windows/system32/bcryptprimitives.dll"
    if not library.exists():
        exports = wine.prefix / "exports.def"
        exports.write_text("LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        subprocess.check_call(["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, exports])


def make_environment(wine, base, environment):
    create = ["micromamba", "create", "-y", "-q", "-p", base, "--platform", "win-64", "-c", "conda-forge"]
    subprocess.check_call([*create, "python=3.11"], env=os.environ | {"CONDA_OVERRIDE_WIN": "10"})
    # Where Python looks for them when no conda environment is active.
    for library in base.glob("Library/bin/*.dll"):
        shutil.copy(library, base / "DLLs")
    wine.run(base / "python.exe", "-m", "venv", "Z:" + str(environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "wine", help="where all that is installed goes")
    options, for_pytest = parser.parse_known_args()
    if missing := [name for name in ("wine", "wineserver", "ld", "micromamba") if not shutil.which(name)]:
        sys.exit(f"install these programs first: {', '.join(missing)}")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    wine, python = Wine(folder), folder / "venv" / "Scripts" / "python.exe"
    install = (python, "-m", "pip", "install", "--quiet", "--no-compile", "--constraint", "constraints.txt")
    try:
        if not python.exists():
            make_prefix(wine)
            make_environment(wine, folder / "python", folder / "venv")
        wine.run(*install, "torch", "pytest", ".")
        wine.run(python, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "tests/windows", *for_pytest)
    finally:
        wine.stop()


if __name__ == "__main__":
    main()
