"""The `minicaffe` command.

A subcommand is a row in COMMANDS and a module here of the same name, with a docstring (a summary line,
then an example), `add_arguments(parser)` and `run(args)`. `args.command` is the name that was typed.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from minicaffe.cli._flags import Parser
from minicaffe.cli._running import execute, exit_status
from minicaffe.errors import CaffeError, did_you_mean, quoted

# Each command, with its other names. "-" and "_" are the same in all of them.
COMMANDS: dict[str, tuple[str, ...]] = {
    # Training
    "train": (),
    "test": (),
    "time": (),
    "plot": (),
    "device-query": (),

    # Using and inspecting a net
    "check": (),
    "summary": (),
    "draw": (),
    "predict": (),
    "export": (),
    "optimize": (),
    "quantize": (),
    "run": (),
    "warm-up": (),

    # Data
    "convert-imageset": (),
    "convert-annoset": (),
    "create-label-map": (),
    "get-image-size": (),
    "convert-mnist": ("convert_mnist_data",),
    "convert-mnist-siamese": ("convert_mnist_siamese_data",),
    "convert-cifar": ("convert_cifar_data",),
    "compute-image-mean": (),
    "extract-features": (),

    # Files
    "upgrade": ("upgrade_net_proto_text", "upgrade_net_proto_binary", "upgrade_solver_proto_text"),
    "import-mxnet": (),
    "import-onnx": (),

}  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and give its exit status."""
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def tool() -> int:
    """One of Caffe's tools, such as convert_imageset, run as a program of that name."""
    atexit.register(gc.freeze)  # a last search for garbage would take as long as a small job does
    return main([Path(sys.argv[0]).name.partition(".")[0], *sys.argv[1:]])


def _dispatch(words: list[str]) -> int | None:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    at = _command_index(words)
    if at is None:
        _overview().parse(words or ["--help"])
        raise CaffeError("no command was given", help="minicaffe --help lists the commands")
    typed = words.pop(at)
    name = _command_named(typed)
    if name is None:
        cure = did_you_mean(typed, COMMANDS) or "minicaffe --help lists the commands"
        raise CaffeError(f"unknown command {quoted(typed)}", help=cure)
    module = importlib.import_module(f"{__name__}.{_module_name(name)}")
    parser = Parser(f"minicaffe {name}", module.__doc__ or "")
    module.add_arguments(parser)
    parser.set_defaults(command=typed)
    return execute(module.run, parser.parse(words))


def _command_index(words: list[str]) -> int | None:
    """Where the command stands. Flags may come before it, and a flag's value may look like a command."""
    bare = [i for i, word in enumerate(words) if not word.startswith("-")]
    free = [i for i in bare if i == 0 or i - 1 in bare or "=" in words[i - 1]]
    known = [i for i in bare if _command_named(words[i])]
    return next(iter(free[:1] if free[:1] == [0] else [i for i in free if i in known] or known or bare), None)


def _module_name(command: str) -> str:
    return command.replace("-", "_")


def _command_named(word: str) -> str | None:
    for name, aliases in COMMANDS.items():
        if _module_name(word) in map(_module_name, (name, *aliases)):
            return name
    return None


def _overview() -> Parser:
    rows = "\n".join(f"  {name:<23}{_summary(name)}" for name in COMMANDS)
    about = f"""Train and run Caffe nets.

commands:
{rows}

example:
  minicaffe train lenet

`minicaffe COMMAND --help` describes a command."""
    return Parser("minicaffe", about, usage="%(prog)s COMMAND [options]")


def _summary(command: str) -> str:
    """The first line of a command's docstring, read without importing all that the command needs."""
    import ast
    from importlib import resources

    source = (resources.files(__name__) / f"{_module_name(command)}.py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
