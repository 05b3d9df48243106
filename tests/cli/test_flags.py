import pytest

from minicaffe.cli._flags import Parser
from minicaffe.errors import CaffeError


def parse(line):
    parser = Parser("tool", "A tool.")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--resize-width", type=int, default=0)
    parser.add_argument("-o", "--output")
    parser.add_argument("--gray", action="store_true")
    parser.add_argument("--size", nargs=2, type=int)
    return parser.parse(line.split())


SPELLINGS = {
    "-resize_width 3": {"resize_width": 3},
    "--resize_width=3": {"resize_width": 3},
    "-resize-width=3": {"resize_width": 3},
    "--resize-width -3": {"resize_width": -3},
    "-resize_width 1 -resize_width 3": {"resize_width": 3},
    "-o -gray": {"output": "-gray", "gray": False},
    "-output=": {"output": ""},
    "-gray true": {"gray": True, "files": ["true"]},
    "-gray -nogray": {"gray": False},
    "--gray --gray=F": {"gray": False},
    "--nogray --gray=yes": {"gray": True},
    "a -gray b -o x c": {"files": ["a", "b", "c"], "output": "x"},
    "a -- -gray": {"files": ["a", "-gray"], "gray": False},
    "a --size 2 3 b": {"files": ["a", "b"], "size": [2, 3]},
    "-alsologtostderr -v 2 -stderrthreshold=1 a": {"files": ["a"]},
}


@pytest.mark.parametrize("line, expected", SPELLINGS.items())
def test_spelling(line, expected):
    assert expected.items() <= vars(parse(line)).items()


MISTAKES = {
    "--resize": "unknown command line flag 'resize'",
    "-grey": 'did you mean "--gray"',
    "-nooutput": "unknown command line flag 'nooutput'",
    "-gray=maybe": "must be true or false",
    "-resize_width x": "invalid int value",
    "-o": "needs a value",
    "--threads 0": "above 0",
}


@pytest.mark.parametrize("line, message", MISTAKES.items())
def test_mistake(line, message):
    with pytest.raises(CaffeError, match=message):
        parse(line)
