from pathlib import Path

import numpy as np
import pytest
from runs import HEAD, HIDDEN, INPUT, final_accuracy, run

from minicaffe.errors import CaffeError
from minicaffe.formats.prototxt import parse_net, read_net
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, NetState
from minicaffe.training.completion import complete
from minicaffe.training.deploy import deploy_net
from minicaffe.training.options import Options

DEPLOY = """input: "data" input_dim: 1 input_dim: 3 input_dim: 12 input_dim: 12
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv" batch_norm_param { use_global_stats: true } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc" inner_product_param { num_output: 2 } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
"""


def completed(text, **options):
    done = complete(parse_net(text), Options(**options), [NetState(phase=TRAIN), NetState(phase=TEST)])
    return list(done.net.message.layer)


def test_a_fragment_gets_data_a_classifier_a_loss_and_accuracy():
    Path("part.prototxt").write_text(HIDDEN.replace('"data"', '"pool5"'))
    log = run("minicaffe train part.prototxt --iterations 300 --lr 0.05")
    for said in 'Fed "pool5"', '"classifier", with 10 outputs', "SoftmaxWithLoss", "Accuracy":
        assert said in log
    assert final_accuracy(log) > 0.7
    assert "classifier\tbackward" in run("minicaffe time part.prototxt --iterations 1")


def test_a_deploy_net_learns_as_many_classes_as_it_has_outputs():
    Path("deploy.prototxt").write_text(DEPLOY)
    log = run("minicaffe train deploy.prototxt --iterations 40")
    for said in "first 2 classes", 'filler to "conv", "fc"', "batch size to 64", "BatchNorm":
        assert said in log
    assert final_accuracy(log) > 0.9
    kinds = [[x.type for x in read_net(f"{at}/deploy.prototxt").message.layer] for at in (".", "runs/deploy")]
    assert kinds[0] == kinds[1]


def test_fine_tuning_a_deploy_net_keeps_its_statistics_and_fills_a_new_layer():
    layers = {layer.name: layer for layer in completed(DEPLOY, weights=["trained.caffemodel"])}
    assert layers["bn"].batch_norm_param.use_global_stats
    assert layers["fc"].inner_product_param.weight_filler.type == "xavier"


def test_scores_need_no_second_classifier():
    scores = HEAD[: HEAD.index('layer { name: "loss"')]
    assert [layer.name for layer in completed(INPUT + HIDDEN + scores)[-3:]] == ["fc2", "loss", "accuracy"]


def test_a_whole_net_is_not_given_fillers():
    layers = completed(INPUT + HIDDEN.replace('weight_filler { type: "xavier" }', "") + HEAD)
    assert not layers[2].inner_product_param.HasField("weight_filler")


def test_a_dangling_label_is_fed():
    assert list(completed(HIDDEN + HEAD)[0].top) == ["data", "label"]


def test_test_batches_add_up_to_the_test_set_unless_the_net_fixes_its_batch_size():
    fixed = 'layer { name: "r" type: "Reshape" bottom: "data" top: "r"'
    fixed += " reshape_param { shape { dim: [48, 784] } } }"
    for body, sizes in (HIDDEN, [48, 40]), (fixed + HIDDEN.replace('"data"', '"r"'), [48, 48]):
        assert [layer.feed_param.batch_size for layer in completed(INPUT + body + HEAD)[:2]] == sizes


def test_a_net_with_two_outputs_and_no_loss_is_refused():
    with pytest.raises(CaffeError, match="2 outputs"):
        completed(DEPLOY + 'layer { name: "box" type: "Sigmoid" bottom: "conv" top: "box" }')


def test_regression_on_arrays_named_for_the_blobs():
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    np.savez("line.npz", x=x, y=x @ [[1.0], [-2.0], [0.5]])
    Path("line.prototxt").write_text("""
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 1 } }
        layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "y" top: "loss" }""")
    log = run("minicaffe train line.prototxt --data line.npz --lr 0.1")
    assert float(log.rpartition("Final test loss: ")[2]) < 1e-4


def test_the_deploy_net_drops_side_losses_and_what_only_labels_need():
    side = """
        layer { name: "flat" type: "Flatten" bottom: "label" top: "flat" }
        layer { name: "side" type: "Sigmoid" bottom: "fc1" top: "side" }
        layer { name: "l2" type: "SoftmaxWithLoss" bottom: "side" bottom: "flat" top: "l2"
                loss_weight: 0.3 }"""
    layers = list(parse_net(INPUT + HIDDEN + side + HEAD).message.layer)
    deploy = deploy_net("net", layers, {"data": (1, 6)})
    assert [layer.name for layer in deploy.layer] == ["input", "fc1", "relu1", "drop1", "fc2", "prob"]
    assert list(deploy.layer[0].top) == ["data"]


def test_a_deploy_net_that_was_given_a_loss_still_gets_fillers():
    layers = completed((INPUT + HIDDEN + HEAD).replace('weight_filler { type: "xavier" }', ""))
    assert layers[2].inner_product_param.weight_filler.type == "msra"
