"""Caffe's programs, where scripts look for them: under `build/` in a checkout that was never built."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from minicaffe.errors import quoted
from minicaffe.log import logger

_UPGRADERS = "upgrade_net_proto_binary", "upgrade_net_proto_text", "upgrade_solver_proto_text"
_SSD_TOOLS = "convert_annoset", "create_label_map", "get_image_size"
_TOOLS = "caffe", "compute_image_mean", "convert_imageset", "extract_features", *_UPGRADERS, *_SSD_TOOLS
PLACES = [
    *(f"tools/{name}" for name in _TOOLS),
    "examples/cifar10/convert_cifar_data",
    "examples/mnist/convert_mnist_data",
    "examples/siamese/convert_mnist_siamese_data",
]
_MENTION = re.compile(r"""((?:[^\s"'=(`:;|&<>]*/)?)(?<![\w.-])build/(?:tools|examples)\b""")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export )?(\w+)[ \t]*=[ \t]*["']?([^\s"'`(;]*)["']?[ \t]*$""", re.MULTILINE
)
_SUFFIX = ".exe" if sys.platform == "win32" else ""


def programs_folder() -> Path | None:
    """Where pip put the commands of this installation."""
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    folders = [*(Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes), Path(sys.argv[0]).parent]
    return next((x.absolute() for x in folders if (x / f"minicaffe{_SUFFIX}").is_file()), None)


def supply_to_checkout() -> None:
    """Supply the Caffe checkout that holds the current folder, if there is one."""
    if root := _checkout_above(Path.cwd()):
        _supply(root)


def supply_for(script: Path, text: str) -> None:
    """Supply each `build/` that a script may mean. Outside the current folder, it must be a checkout's."""
    roots = dict.fromkeys(_mentioned_roots(text))
    if "build/" in text or script.suffix != ".py":  # a shell script may leave it to those that it calls
        roots |= dict.fromkeys(filter(None, map(_checkout_above, (Path.cwd(), script.resolve().parent))))
    roots_found = [root for root in roots if _is_checkout(root)]
    for root in roots:
        if _is_checkout(root) or (not roots_found and root.is_relative_to(Path.cwd().resolve())):
            _supply(root)
        elif not roots_found and not (root / "build").exists():
            logger.warning(
                "The script wants Caffe's programs in %s. If it fails to find them, call them by name: "
                "`caffe train`, not `build/tools/caffe train`",
                quoted(root / "build"),
            )


def _mentioned_roots(text: str) -> Iterator[Path]:
    """The folders before `build/tools` and `build/examples`, where the text alone tells them."""
    code = re.sub(r"(?m)^\s*#.*", "", text)
    variables = {**dict(_ASSIGNMENT.findall(code)), **os.environ}
    for prefix in _MENTION.findall(code):
        prefix = re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], "$"), prefix)
        if prefix != "/" and not re.search(r"[$%{}*)]", prefix):
            yield Path(os.path.expanduser(prefix)).resolve()


def _is_checkout(folder: Path) -> bool:
    return (folder / "src/caffe").is_dir()


def _checkout_above(folder: Path) -> Path | None:
    return next(filter(_is_checkout, (folder.resolve(), *folder.resolve().parents)), None)


def _supply(root: Path) -> None:
    build, programs = (root / "build").resolve(), programs_folder()
    if programs is None or (build / f"tools/caffe{_SUFFIX}").exists():
        return
    try:
        for place in PLACES:
            program = programs / f"{Path(place).name}{_SUFFIX}"
            for link in (build / f"{place}{ending}{_SUFFIX}" for ending in ("", ".bin")):
                if program.exists() and not link.exists():
                    _link(link, program)
    except OSError as error:
        logger.warning("Cannot put Caffe's programs in %s: %s", quoted(build), error.strerror)
    else:
        logger.warning("Caffe is not built, so %s now has links to minicaffe's programs", quoted(build))


def _link(link: Path, program: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)  # a link into an environment that is gone
    if sys.platform == "win32":  # where only some may make links, and the program is a small launcher
        shutil.copy(program, link)
    else:
        link.symlink_to(program)
