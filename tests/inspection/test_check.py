import os
import subprocess
import sys

import pytest

from minicaffe.cli import main

INPUT = 'layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [2, 3, 8, 8] } } }\n'
DATA = """layer { name: "db" type: "Data" top: "data" top: "label" data_param { source: "absent"
    batch_size: 4 } %s }\n"""
FC = """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
    inner_product_param { num_output: 5 %s } }\n"""
XAVIER = 'weight_filler { type: "xavier" }'
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }\n'
SOLVER = 'base_lr: 0.1 lr_policy: "fixed" max_iter: 1\n'


@pytest.fixture
def check(tmp_path, capsys):
    def run(text, *flags, **files):
        for name, content in {"file": text, **files}.items():
            (tmp_path / name).write_text(content)
        status = main(["check", str(tmp_path / "file"), *flags])
        return status, *(stream.replace(f"{tmp_path}{os.sep}", "") for stream in capsys.readouterr())

    return run


def headlines(err, severity):
    return [line for line in err.splitlines() if f": {severity}: " in line]


def test_a_sound_net_shows_its_outputs(check):
    status, out, err = check(INPUT + FC % "")
    assert (status, err) == (0, "")
    assert out == "TEST: 2 layers; outputs: fc (2x5)\nfile: OK\n"


def test_absent_data_leaves_shapes_unknown(check):
    status, out, err = check(DATA % "" + FC % XAVIER + LOSS)
    assert status == 0 and "loss (unknown)" in out
    assert headlines(err, "warning") == ['file:1:71: warning: layer "db": cannot find "absent"']


def test_all_problems_are_reported_at_once_and_once_each(check):
    text = (
        INPUT
        + """\
layer { name: "a" type: "Convolution" bottom: "data" top: "a" convolution_param { kernal_size: 3 } }
layer { name: "b" type: "Relu" bottom: "a" top: "b" }
layer { name: "c" type: "Dropout" bottom: "data" top: "c" dropout_param { dropout_ratio: 2 } }
layer { name: "d" type: "TanH" bottom: "dat" top: "d" }
layer { name: "e" type: "TanH" bottom: "a" top: "e" odd_param { inner { list: [1, -2] } } }
layer { name: "f" type: "Tile" bottom: "data" top: "f" tile_param { tiles: 2 axis: 4 }
        include { phase: TEST } }
"""
    )
    status, out, err = check(text)
    assert status == 1 and out.endswith("file: 6 errors\n")
    places = [line.split(":")[1] + line.split(":")[4] for line in headlines(err, "error")]
    assert places == [f'{number} layer "{name}"' for number, name in enumerate("abcdef", 2)]
    assert 'did you mean "kernel_size"' in err and "Traceback" not in err


@pytest.mark.parametrize("text", ["", "layer {", 'layer { name: "a" layer { name: "b" } layer {} }'])
def test_a_file_that_cannot_be_read_gives_one_error(check, text):
    status, out, _ = check(text)
    assert status == 1 and out.endswith("file: 1 error\n")


def test_a_net_for_training_alone_is_not_checked_in_test(check):
    text = DATA % "include { phase: TRAIN }" + FC % XAVIER + LOSS
    status, out, _ = check(text)
    assert status == 0 and "TEST" not in out
    status, _, err = check(text, "--phase", "test")
    assert status == 1 and "its rules leave it out of this TEST net" in err


def test_a_fault_in_one_phase_is_shown_against_that_phase(check):
    status, out, _ = check(INPUT + FC % XAVIER + LOSS.replace("}", "include { phase: TRAIN } }"))
    assert status == 1
    assert out.startswith("TRAIN: 3 layers, 1 error; ") and "\nTEST: 2 layers; " in out


def test_each_stage_is_checked_in_a_state_where_it_is_whole(check):
    sources = "".join(DATA % f'include {{ phase: TEST stage: "{stage}" }}' for stage in ("val", "holdout"))
    status, out, _ = check(sources + FC % XAVIER + LOSS)
    assert status == 0
    assert [line.split(":")[0] for line in out.splitlines()] == [
        "TEST, stage val",
        "TEST, stage holdout",
        "file",
    ]


@pytest.mark.parametrize("rule", ['stage: "extra"', "min_level: 2"])
def test_a_mistake_is_found_in_a_layer_that_is_left_out_by_default(check, rule):
    status, _, err = check(INPUT + f'layer {{ type: "TanH" bottom: "dta" top: "y" include {{ {rule} }} }}')
    assert status == 1 and 'did you mean "data"' in err


LABELLED = INPUT + 'layer { name: "l" type: "Input" top: "label" input_param { shape { dim: 2 } } }\n'
NORM = 'layer { type: "BatchNorm" bottom: "fc" top: "fc" batch_norm_param { use_global_stats: %s } }\n'


@pytest.mark.parametrize("source", [LABELLED, DATA % ""], ids=["shapes known", "data absent"])
@pytest.mark.parametrize(
    "layers, remark",
    [
        (FC % "", "its weights start at zero"),
        (FC % 'weight_filler { type: "xavier" std: 0.1 }', "std has no effect on the xavier filler"),
        (FC % XAVIER + NORM % "true", "its statistics were never gathered"),
        (FC % XAVIER + NORM % "false", "in TEST this uses the batch's own statistics"),
    ],
)
def test_remarks(check, source, layers, remark):
    status, _, err = check(source + layers + LOSS)
    [found] = [line for line in headlines(err, "warning") if "cannot find" not in line]
    assert status == 0 and remark in found


def test_an_ignored_k_is_mentioned(check):
    lrn = 'layer { type: "LRN" bottom: "data" top: "y" lrn_param { norm_region: WITHIN_CHANNEL k: 2 } }'
    status, _, err = check(INPUT + lrn)
    assert status == 0 and " k " in headlines(err, "warning")[0]


def test_a_bad_filler_is_found_without_the_data(check):
    status, _, err = check(DATA % "" + FC % 'weight_filler { type: "xaver" }')
    assert status == 1 and 'did you mean "xavier"' in err


def test_a_python_layer_is_not_run(check, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = 'layer { type: "Python" top: "x" python_param { module: "unchecked" layer: "L" } }'
    status, out, _ = check(text, **{"unchecked.py": "raise SystemExit(9)"})
    assert status == 0 and "x (unknown)" in out and "unchecked" not in sys.modules


def test_a_solver_is_checked_with_its_nets(check):
    solver = 'net: "net" lr_policy: "stepp" base_lr: 0.1\ntest_iter: 1 momentun: 0.9'
    status, out, err = check(solver, net=INPUT + FC % "" + LOSS)
    assert status == 1 and out.endswith("4 errors, 1 warning\n")
    for part in 'did you mean "step"', "needs a test_interval", 'no field "momentun"', "net:4:":
        assert part in err


def test_an_absent_net_does_not_hide_the_others(check):
    solver = SOLVER + 'train_net: "absent" test_net: "net" test_iter: 1 test_interval: 1'
    status, out, err = check(solver, net=INPUT + FC % "")
    assert status == 0 and "TEST: 2 layers" in out and 'file:2:1: warning: cannot find "absent"' in err
    assert "not checked" in check(SOLVER + 'net: "absent"')[1]


def test_a_solver_that_fine_tunes_needs_no_fillers(check):
    net = LABELLED + FC % "" + LOSS
    assert "start at zero" in check(SOLVER + 'net: "net"', net=net)[2]
    [warning] = headlines(check(SOLVER + 'net: "net" weights: "w.caffemodel"', net=net)[2], "warning")
    assert 'cannot find "w.caffemodel"' in warning


def test_a_test_net_must_fit_the_train_nets_blobs(check):
    solver = SOLVER + 'train_net: "a" test_net: "b" test_iter: 1 test_interval: 1'
    status, _, err = check(solver, a=INPUT + FC % "", b=INPUT.replace("8, 8", "4, 4") + FC % "")
    assert status == 1 and "5x48 and 5 in the test net, but 5x192 and 5 in the train net" in err


def test_names_cannot_drive_the_terminal(check):
    _, out, err = check(INPUT.replace('"data"', r'"\033[2J"') + FC % "")
    assert "\033" not in out + err and r"\x1b[2J" in out


def test_it_imports_nothing_heavy(tmp_path):
    (tmp_path / "net").write_text(DATA % "" + FC % XAVIER + LOSS)
    script = "import sys, minicaffe.cli as cli; cli.main(['check', sys.argv[1]]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "net"], capture_output=True, text=True)
    assert "OK" in done.stdout
    assert not {"numba", "h5py", "lmdb", "PIL", "rich", "jax"} & set(done.stdout.split())
