"""`minicaffe run`. Scripts run in processes of their own, since it patches libraries for good."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import run
from stores import write_idx

from minicaffe.data.databases import open_database
from minicaffe.legacy import hints, scipy_misc, tools
from minicaffe.proto.caffe_pb2 import Datum

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "minicaffe", "run"]
needs_shell = pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
needs_programs = pytest.mark.skipif(not tools.programs_folder(), reason="needs an installed minicaffe")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOG_minloglevel", "0")


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def launch(*words, status=0, program=RUN):
    done = subprocess.run([*program, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_a_script_gets_its_arguments_and_gives_its_status():
    write("a b/helper.py")
    text = "import os, sys, helper; print(__name__, sys.argv[1:], os.environ['OMP_NUM_THREADS']); sys.exit(7)"
    done = launch("--threads", "3", write("a b/s.py", text), "--help", "*", "--", "-gpu=0", "train", status=7)
    assert done.stdout == "__main__ ['--help', '*', '--', '-gpu=0', 'train'] 3\n"


NAMES = """
import sys
assert not {"numpy", "cv2", "PIL"} & set(sys.modules)  # so settings that must come first still do
import collections, time, numpy as np, PIL.Image
from numpy import *
assert float is type(1.0) is np.float and np.int is type(1) and np.zeros(1, np.object).dtype == object
assert (Inf, np.NINF, product([2, 3]), np.rank([[1]]), np.asscalar(np.ones((1, 1)))) == (inf, -inf, 6, 2, 1)
a = np.array([[1, 2], [3, 7]], np.uint8)
assert (a.tostring(), a.tostring(order="F"), a[0, 0].tostring()) == (b"\\1\\2\\3\\7", b"\\1\\3\\2\\7", b"\\1")
b = np.fromstring(a.tostring(), dtype=np.uint8)
b[0] = 5
assert b.tolist() == [5, 2, 3, 7] and np.fromstring("1 2", int, sep=" ").tolist() == [1, 2]
assert (a.ptp(), a.ptp(axis=1).tolist(), np.in1d(a, [2]).tolist()) == (6, [1, 4], [0, 1, 0, 0])
a.itemset(1, 9), a.itemset((1, 0), 8), a.itemset(1, 1, 0)
assert a.tolist() == [[1, 9], [8, 0]] and np.asfarray(a).dtype == np.float_ == np.float64
assert np.lib.pad([1], 1).tolist() == [0, 1, 0] and np.msort(a).tolist() == [[1, 0], [8, 9]]
assert isinstance([], collections.Iterable) and time.clock() > 0 and PIL.Image.ANTIALIAS == PIL.Image.LANCZOS
"""


def test_removed_names_mean_what_they_meant():
    launch(write("s.py", NAMES))


def test_yaml_needs_no_loader_and_scipy_has_its_images():
    pytest.importorskip("yaml"), pytest.importorskip("scipy")
    text = """import yaml, scipy.misc; from scipy.misc import imread
assert yaml.load("'feat_stride': 16") == {"feat_stride": 16} and scipy.misc.imread is imread
yaml.load("!!python/object/apply:os.getcwd []")"""
    assert "ConstructorError" in launch(write("s.py", text), status=1).stderr


def test_scipys_image_functions():
    ramp = np.array([[-1, 0], [1, 3]], "f")
    assert scipy_misc.bytescale(ramp).tolist() == [[0, 64], [128, 255]]
    assert np.array(scipy_misc.toimage(ramp, cmin=0, cmax=2)).tolist() == [[0, 0], [128, 255]]
    assert scipy_misc.imresize(ramp, 200, "nearest")[1].tolist() == [0, 0, 64, 64]
    assert scipy_misc.imresize(ramp, 0.5, mode="F").tolist() == [[0.75]]
    assert scipy_misc.imresize(np.ones((3, 5, 7)), (2, 4)).shape == (2, 4, 3)
    scipy_misc.imsave("a.png", pixels := np.arange(27, dtype=np.uint8).reshape(3, 3, 3))
    assert scipy_misc.imread("a.png").tolist() == pixels.tolist()
    assert scipy_misc.imread("a.png", flatten=True)[0, 0] == pytest.approx(0.587 + 2 * 0.114)


def test_importing_caffe_patches_nothing_but_loads_pillow():
    text = "import caffe, numpy, PIL, time; PIL.Image; assert not hasattr(time, 'clock'); numpy.float"
    done = launch(
        "-c",
        f"import sys; sys.path.insert(0, {str(ROOT / 'minicaffe/alias')!r}); {text}",
        program=[sys.executable],
        status=1,
    )
    assert "has no attribute 'float'" in done.stderr


CHECKOUT = """
import sys; sys.path.insert(0, "fork/python")
import caffe, caffe.io, caffe_pb2, minicaffe
from caffe.model_libs import answer
from caffe import extras
assert caffe is minicaffe and caffe.io.Transformer and answer == caffe.TEST and extras
assert caffe_pb2 is caffe.proto.caffe_pb2
"""


@pytest.fixture
def fork():
    for name in "__init__", "io":
        write(f"fork/python/caffe/{name}.py", "from ._caffe import Net")
    write("fork/python/caffe/model_libs.py", "import caffe; answer = caffe.TEST")
    write("fork/python/caffe/extras.py")
    write("caffe_pb2.py", "_descriptor.FieldDescriptor(name='as an old protoc wrote it')")


def test_an_unbuilt_checkout_gives_only_what_we_lack(fork):
    launch(write("s.py", CHECKOUT))


def test_one_call_does_it_after_a_failed_import_and_for_child_processes(fork):
    text = f"""
import subprocess, sys, numpy; sys.path.insert(0, "fork/python")
try: import caffe
except ImportError: pass
import minicaffe; minicaffe.legacy.install(); minicaffe.legacy.install()
{CHECKOUT}
assert numpy.int is int
subprocess.run([sys.executable, "-c", "import numpy; numpy.int"], check=True)"""
    launch(write("s.py", text), program=[sys.executable])


def test_another_sitecustomize_still_runs(monkeypatch):
    write("site/sitecustomize.py", "print('theirs')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), "site"]))
    assert launch("python2", "-c", "import time; time.clock").stdout.split() == ["theirs"] * 2


def test_an_opencv_without_a_caffe_reader_gets_ours():
    write("cv2/__init__.py", "from . import dnn; dnn_registerLayer = dnn_unregisterLayer = print")
    write("cv2/dnn.py", "def readNet(*files): return 'theirs'")
    write(
        "net.prototxt",
        'input: "x" input_shape { dim: 1 } layer { name: "y" type: "TanH" bottom: "x" top: "y" }',
    )
    text = (
        "import cv2.dnn as d; print(d.readNetFromCaffe('net.prototxt').getLayerNames(), d.readNet('m.onnx'))"
    )
    assert launch(write("s.py", text)).stdout == "('y',) theirs\n"


INDICES = """
import cv2, minicaffe
net = minicaffe.dnn.readNetFromCaffe("net.prototxt")
names, ends = net.getLayerNames(), net.getUnconnectedOutLayers()
assert [names[i[0] - 1] for i in ends] == [names[i - 1] for i in ends] == ["y"]
boxes = [[0, 0, 9, 9], [1, 0, 9, 9], [20, 0, 9, 9]]
kept = cv2.dnn.NMSBoxes(boxes, [0.6, 0.9, 0.7], 0.5, 0.5)
assert [i[0] for i in kept] == list(kept) == kept.flatten().tolist() == [1, 2]
assert boxes[kept[1][0]] is boxes[kept[1]] is boxes[2] and f"{kept[0]}" == "1" and {kept.sum()} == {3}
assert len(cv2.dnn.NMSBoxes(boxes, [0.1] * 3, 0.5, 0.5)) == 0
"""


def test_opencvs_indices_are_read_in_the_old_way_and_the_new():
    pytest.importorskip("cv2")
    write("net.prototxt", 'input: "x" input_shape {} layer { name: "y" type: "TanH" bottom: "x" top: "y" }')
    launch(write("s.py", INDICES))


@needs_shell
@needs_programs
@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n")])
def test_a_shell_script_finds_the_programs_and_python(start, end):
    write("src/caffe/net.cpp")
    lines = (
        "#!/usr/bin/env sh",
        "set -e",
        "./build/tools/caffe.bin \\",
        "  -version",
        'python2 -c "$1"',
        "echo $0",
    )
    script = write("examples/go.sh", start + end.join(lines) + end)
    done = launch(script, "import numpy; print(numpy.int(2.5))")
    assert done.stdout.startswith("caffe version 1.0.0") and done.stdout.split()[-2:] == ["2", script]
    assert "now has links" in done.stderr and launch(script, "").stderr == ""
    assert "IDX" in launch("--help", program=["build/examples/mnist/convert_mnist_data.bin"]).stdout


@needs_programs
@pytest.mark.parametrize(
    "text, made",
    [
        ("TOOLS=./build/tools", "here/build"),
        ("ROOT=third_party/caffe\n${ROOT}/build/tools/caffe train", "here/third_party/caffe/build"),
        ("os.system('../checkout/build/examples/x.bin')", "checkout/build"),
        ("$CAFFE_ROOT/build/tools/caffe", "checkout/build"),
        ("../build/tools/caffe", None),
        ("../built/build/tools/caffe", None),
        ("$UNKNOWN/build/tools/caffe; root + '/build/tools'", None),
        ("# build/tools/caffe\nrebuild/tools", None),
    ],
)
def test_where_links_are_made(text, made, tmp_path, monkeypatch):
    write("here/s.sh"), write("checkout/src/caffe/a"), write("built/src/caffe/a")
    write(f"built/build/tools/caffe{'.exe' * (os.name == 'nt')}")
    monkeypatch.chdir("here")
    monkeypatch.setenv("CAFFE_ROOT", str(tmp_path / "checkout"))
    tools.supply_for(Path("s.sh"), text)
    found = {path.parents[1] for path in tmp_path.rglob("convert_imageset*")}
    assert found == ({tmp_path / made} if made else set())


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_a_signal_reaches_the_script():
    text = (
        "import signal, sys; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [*RUN, write("s.py", text)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        assert child.wait(30) == 9


def test_python_2_in_an_imported_file_is_explained_after_the_traceback():
    write("lib/old.py", "print 'hello'")
    said = launch(write("s.py", "import lib.old"), status=1).stderr
    assert said.index("SyntaxError") < said.index("help: this is Python 2")
    assert f"fissix -w {Path('lib').absolute()}" in said


@pytest.mark.parametrize(
    "code, advice",
    [
        ("print 1", "Python 2"),
        ("try: pass\nexcept OSError, e: pass", "Python 2"),
        ("raise OSError, 'x'", "Python 2"),
        ("x = 10L", "Python 2"),
        ("if 1:\n\tx = 1\n        y = 2", "tabs"),
        ("xrange(1)", "Python 2"),
        ("import cPickle", "Python 2"),
        ("{}.iteritems()", "Python 2"),
        ("{}.keys()[0]", "Python 2"),
        ("np.zeros(4 / 2)", "//"),
        ("np.zeros(4)[: np.floor(2.5)]", "//"),
        ("np.zeros(4)[1.0]", "//"),
        ("np.set_printoptions(threshold=np.nan)", "maxsize"),
        ("np.load('caffe/imagenet/ilsvrc_2012_mean.npy')", "does not ship"),
        ("print(1", None),
        ("1 / 0", None),
    ],
)
def test_hints(code, advice):
    with pytest.raises(Exception) as caught:  # noqa: B017
        exec(code, {"np": np})
    found = hints.hint(caught.value)
    assert advice in found if advice else found is None


@pytest.mark.parametrize(
    "name, message",
    [("absent.py", "cannot find"), ("a.ipynb", "is a notebook"), ("a.prototxt", "minicaffe train")],
)
def test_what_cannot_be_run_is_named(name, message):
    write("a.ipynb"), write("a.prototxt")
    assert message in launch(name, status=1).stderr


def test_siamese_pairs_are_labelled_by_whether_they_match():
    numbers = np.arange(150)
    (
        write_idx(Path("images"), numbers[:, None, None] * np.ones((2, 3))),
        write_idx(Path("labels"), numbers % 3),
    )
    run("minicaffe convert_mnist_siamese_data images labels db")
    pairs = [Datum.FromString(record) for chunk in open_database(Path("db")).chunks() for record in chunk]
    assert len(pairs) == 150 and Path("db/CURRENT").exists() and 30 < sum(x.label for x in pairs) < 70
    for pair in pairs:
        first, second = pair.data[0], pair.data[-1]
        assert (pair.channels, pair.height, pair.width) == (2, 2, 3)
        assert pair.data == bytes([first] * 6 + [second] * 6) and pair.label == (first % 3 == second % 3)


def test_the_stubs_name_only_what_exists():
    import caffe

    text = (ROOT / "stubs/caffe/__init__.pyi").read_text()
    names = [line.split()[-1] for line in text.splitlines() if " as " in line and line.startswith("from")]
    assert "Net" in names and all(hasattr(caffe, name) for name in names)
