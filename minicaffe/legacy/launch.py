"""Starting a script, in an environment that prepares it and every program that it starts."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.paths import read_text, reporting
from minicaffe.legacy import tools

_HERE = Path(__file__).absolute().parent
_SHELLS = "sh", "bash", "dash", "ksh", "zsh"


def pass_on() -> None:
    """From now on, child processes find our programs first, and `python` or `python2` is this Python."""
    os.environ["MINICAFFE_RUN_PYTHON"] = sys.executable
    os.environ["MINICAFFE_RUN_PREFIX"] = sys.prefix + sys.version[:4]  # as startup/sitecustomize.py checks
    _put_first("PYTHONPATH", _HERE / "startup")
    for folder in Path(sys.executable).parent if sys.platform == "win32" else None, tools.programs_folder():
        if folder:
            _put_first("PATH", folder)
    _put_first("PATH", _HERE / "bin")


def _put_first(variable: str, folder: Path) -> None:
    others = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
    os.environ[variable] = os.pathsep.join([str(folder), *(x for x in others if x != str(folder))])


def run(script: str, arguments: Sequence[str]) -> int:
    """Become the script, so that it gets the signals and gives the status. Windows can only wait for it."""
    pass_on()
    command = [*_command(script), *arguments]
    with reporting("run", script):
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the script too
            return subprocess.call(command)
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores them, and the script would inherit that
            signal.signal(number, signal.SIG_DFL)
        return os.execv(command[0], command)


def _command(script: str) -> list[str]:
    path = Path(script)
    if not path.is_file():
        if script in ("python", "python2", "python2.7", "python3"):
            return [sys.executable]
        if program := shutil.which(script):
            return [program]
        raise CaffeError(f"cannot find the script or program {quoted(script)}")
    if path.suffix == ".ipynb":
        cure = "begin it with `import minicaffe; minicaffe.legacy.install()`"
        raise CaffeError(f"{quoted(script)} is a notebook", help=cure)
    if path.suffix not in (".py", ".sh") and b"\0" in _start_of(path) and shutil.which(os.path.abspath(path)):
        return [os.path.abspath(path)]
    text = read_text(path)
    tools.supply_for(path, text)
    interpreter = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    if interpreter and Path(interpreter[0]).name == "env":
        interpreter = [word for word in interpreter[1:] if word != "-S"]
    name = Path(interpreter[0]).name if interpreter else ""
    if path.suffix == ".py" or "python" in name:
        return [sys.executable, script]
    if path.suffix.lower() in (".bat", ".cmd") and sys.platform == "win32":
        return [os.path.abspath(path)]
    if path.suffix.lower() in (".prototxt", ".bat", ".cmd"):
        cure = "use minicaffe train" if path.suffix == ".prototxt" else "it needs Windows"
        raise CaffeError(f"{quoted(script)} is not a Python or shell script", help=cure)
    command = [_program(interpreter[0] if interpreter else "bash"), *interpreter[1:]]
    if (name in _SHELLS or not name) and path.read_bytes() != text.encode(errors="surrogateescape"):
        return [*command, "-c", text, script]  # a shell would take a BOM or CR for part of a word
    return [*command, script]


def _start_of(path: Path) -> bytes:
    with reporting("open", path), open(path, "rb") as file:
        return file.read(512)


def _program(interpreter: str) -> str:
    """A shebang's program, from wherever this system keeps it."""
    name = Path(interpreter).name
    found = shutil.which(interpreter) or shutil.which(name) or (name in _SHELLS and shutil.which("sh"))
    if not found:
        cure = "run this from Git Bash" if sys.platform == "win32" and name in _SHELLS else None
        raise CaffeError(f"the script needs {quoted(name)}, which is not installed", help=cure)
    return found
