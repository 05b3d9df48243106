"""SSD from data to mAP."""
# ruff: noqa: E501 (lines of prototxt)

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import sketch
from layer_nets import top_of
from PIL import Image
from runs import run

import minicaffe
from minicaffe import TRAIN, CaffeError, model_libs
from minicaffe.data import box_files, box_folders
from minicaffe.data.databases import open_database
from minicaffe.data.interpolation import resized
from minicaffe.data.writer import new_database
from minicaffe.formats.prototxt import parse_net
from minicaffe.layers.forks.detection_evaluate import average_precisions
from minicaffe.proto import caffe_pb2

RECORDED = Path(__file__).with_name("ssd")
PRECISIONS, AUGMENTATION = (
    json.loads((RECORDED / f"{name}.json").read_text())
    for name in ("mean_average_precision", "augmentation_statistics")
)


@pytest.mark.parametrize("case", PRECISIONS["sets"], ids=lambda case: case["name"])
def test_average_precision_is_the_forks(case):
    settings = f"detection_evaluate_param {{ {case['detection_evaluate_param']} }}"
    top = top_of("DetectionEvaluate", settings, [[case["detections"]]], [[case["label"]]])
    np.testing.assert_allclose(top[0, 0], case["result"], atol=1e-6)
    for version, logged in case["logged"].items():
        found = average_precisions([top], version)
        assert np.mean(list(found.values())) == pytest.approx(logged["mAP"], abs=2e-6)
        assert {name: found[int(name)] for name in logged["per_class"]} == pytest.approx(
            logged["per_class"], abs=2e-6
        )


@pytest.mark.parametrize("case", AUGMENTATION["runs"], ids=lambda case: case["name"])
def test_augmentation_has_the_forks_statistics(case, draws=1000):
    picture = AUGMENTATION["image"]
    objects = np.array([(box["label"], 0, *box["bbox"], 0) for box in picture["boxes"]])
    with new_database(Path("db"), "lmdb") as put:
        put(
            "0",
            box_files.record(
                caffe_pb2.Datum(data=base64.b64decode(picture["png_base64"]), encoded=True), objects
            ),
        )
    groups = " ".join(f"{name} {{ {case[name]} }}" for name in ("transform_param", "annotated_data_param"))
    tops = sketch.net(
        f'it AnnotatedData > x,label {groups} data_param {{ source: "db" batch_size: {draws} }}', TRAIN
    ).forward()
    x, (item, label, _, x0, y0, x1, y1, _) = tops["x"], tops["label"][0, 0].T

    def by_draw(weights):
        return np.bincount(item.astype(int), weights, draws)

    area, fill = (x1 - x0) * (y1 - y0), (abs(x) <= 6).all(1).mean((1, 2))
    found = {
        "box_area": area, "box_centre_x": (x0 + x1) / 2, "box_centre_y": (y0 + y1) / 2,
        "boxes_kept": by_draw(None), "no_box_left": by_draw(None) == 0, "summed_box_area": by_draw(area),
        **{f"class_{k}_kept": by_draw(label == k) for k in (1, 2, 3)},
        **{f"pixel_mean_{name}": x[:, c].mean((1, 2)) for c, name in enumerate("bgr")},
        "pixel_mean": x.mean((1, 2, 3)), "fill_share": fill, "visibly_expanded": fill > 0.02,
        "expanded": by_draw(area) < np.prod(objects[:, 4:6] - objects[:, 2:4], 1).sum() - 1e-5,
    }
    for name, wanted in case["statistics"].items():
        error = wanted["std"] * (1 / len(found[name]) + 1 / wanted["count"]) ** 0.5
        assert found[name].mean() == pytest.approx(wanted["mean"], abs=4 * error + 1e-4), name


@pytest.mark.parametrize("way", ["AREA", "NEAREST", "CUBIC", "LANCZOS4"])
@pytest.mark.parametrize("size", [(7, 9), (40, 31), (9, 50)])
def test_resizing_is_opencvs(way, size):
    cv2, image = (
        pytest.importorskip("cv2"),
        np.random.default_rng(0).integers(256, size=(20, 23, 3), dtype=np.uint8),
    )
    wanted = cv2.resize(image, size[::-1], interpolation=getattr(cv2, f"INTER_{way}"))
    assert (
        abs(resized(image.transpose(2, 0, 1), size, way).transpose(1, 2, 0) - wanted.astype(int)).max() <= 1
    )


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def picture(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 20), (9, 8, 7)).save(path)


def voc(*objects):
    corners = "<bndbox><xmin>4</xmin><ymin>5</ymin><xmax>20.0</xmax><ymax>10</ymax></bndbox>"
    parts = "".join(
        f"<object><name>{name}</name>{corners}<difficult>{hard}</difficult></object>"
        for name, hard in objects
    )
    return f"<annotation><size><width>40</width><height>20</height></size>{parts}</annotation>"


CORNERS = [0.1, 0.25, 0.5, 0.5]


def test_the_tools_make_the_forks_files():
    picture("root/a b.png")
    write("root/a.xml", voc(("dog", 0), ("cat", 1), ("dog", 0)))
    write("list.txt", "a b.png a.xml\n")
    write("names.txt", "cat\ndog\n")
    run("minicaffe create_label_map --include_background=true names.txt map.prototxt")
    assert box_files.read_label_map(Path("map.prototxt")) == {"none_of_the_above": 0, "cat": 1, "dog": 2}
    run("minicaffe get_image_size root list.txt sizes.txt")
    assert Path("sizes.txt").read_text() == "a b 20 40\n"
    run(
        "minicaffe convert_annoset --anno_type=detection --label_map_file=map.prototxt --min_dim=30 --encoded=True root/ list.txt db"
    )
    key, content = open_database(Path("db")).first()
    image, objects = box_files.unpack(content, 3)
    assert (key, image.shape) == (b"00000000_a b.png", (3, 30, 60))
    np.testing.assert_allclose(
        objects, [[2, 0, *CORNERS, 0], [2, 1, *CORNERS, 0], [1, 0, *CORNERS, 1]], atol=1e-7
    )
    write("root/a.xml", voc(("dogg", 0)))
    assert 'did you mean "dog"' in run(
        "minicaffe convert-annoset --label-map-file map.prototxt root list.txt other", status=1
    )


def test_records_have_the_forks_field_numbers():
    group = {"group_label": 3, "annotation": [{"instance_id": 1, "bbox": {"ymax": 1, "difficult": True}}]}
    wire = caffe_pb2.AnnotatedDatum(datum={"label": 2}, type=0, annotation_group=[group]).SerializeToString()
    assert wire.hex() == "0a022802" + "1000" + "1a0f0803120b08011207" + "250000803f" + "3001"


def as_voc(names):
    for name in names:
        picture(f"set/JPEGImages/{name}.jpg")
        write(f"set/Annotations/{name}.xml", voc(("café", 0), ("dog", 0)))
    write("set/ImageSets/Main/trainval.txt", "\n".join(names))
    write("set/ImageSets/Main/val.txt", names[-1])


def as_coco(names):
    for split, own in ("train2017", names[:-1]), ("val2017", names[-1:]):
        content = {
            "categories": [{"id": 9, "name": "dog"}, {"id": 4, "name": "café"}],
            "images": [],
            "annotations": [],
        }
        for number, name in enumerate(own):
            picture(f"set/{split}/{name}.jpg")
            content["images"].append({"id": number, "file_name": f"{name}.jpg", "height": 20, "width": 40})
            content["annotations"] += [
                {"image_id": number, "category_id": k, "bbox": [4, 5, 16, 5]} for k in (4, 9)
            ]
        write(f"set/annotations/instances_{split}.json", json.dumps(content))


def as_yolo(names):
    for name in names:
        split = "val" if name == names[-1] else "train"
        picture(f"set/images/{split}/{name}.png")
        write(f"set/labels/{split}/{name}.txt", "0 0.3 0.375 0.4 0.25\r\n1 0.3 0.375 0.4 0.25\r\n")
    write("set/data.yaml", "train: images/train\nnames:\n  1: 'dog'\n  0: café  # hot\nnc: 2\n")


@pytest.mark.parametrize("layout", [as_voc, as_coco, as_yolo])
def test_folder_layouts(layout):
    layout(["a", "b", "c"])
    names, train, test = box_folders.contents(Path("set"))
    assert (names, [each.image.stem for each in train], [each.image.stem for each in test]) == (
        ["café", "dog"],
        ["a", "b"],
        ["c"],
    )
    tops = sketch.net('it AnnotatedData > x,label data_param { source: "set" batch_size: 1 }').forward()
    np.testing.assert_allclose(
        tops["label"][0, 0], [[0, label, 0, *CORNERS, 0] for label in (1, 2)], atol=1e-6
    )


@pytest.mark.parametrize(
    "path, text, fault",
    [
        ("set/a.xml", "<annotation><object>", "a.xml.* is not a Pascal VOC annotation"),
        ("set/a.xml", "<annotation><object><name>x</name></object></annotation>", "it lacks 'bndbox/xmin'"),
        ("set/b.xml", voc(("dog", 0)), 'there is no image "b"'),
        ("set/a.txt", "0 0.5 0.5 nan 0.1", "a class number and four more numbers"),
        ("set/a.txt", "0 10 10 5 5", "in pixels"),
        ("set/notes.md", "", "neither a database nor a folder of images with boxes"),
    ],
)
def test_a_bad_folder_is_explained(path, text, fault):
    picture("set/a.png")
    write(path, text)
    with pytest.raises(CaffeError, match=fault):
        box_folders.contents(Path("set"))


def test_model_libs_builds_ssd300():
    net = minicaffe.NetSpec()
    net.data = minicaffe.layers.Input(shape={"dim": [1, 3, 300, 300]})
    model_libs.VGGNetBody(
        net, "data", fully_conv=True, reduced=True, dilated=True, dropout=False, freeze_layers=["conv1_1"]
    )
    assert net.keys()[-1] == "relu7"
    model_libs.ConvBNLayer(net, "relu7", "conv6_2", False, True, 512, 3, 1, 2)
    sizes = {"min_sizes": [30, 60, 111], "max_sizes": [60, 111, 162], "aspect_ratios": [[2], [2, 3], [2, 3]]}
    model_libs.CreateMultiBoxHead(
        net,
        num_classes=21,
        from_layers=["conv4_3", "fc7", "conv6_2"],
        normalizations=[20, -1, -1],
        use_batchnorm=False,
        **sizes,
    )
    graph = minicaffe.graph.Graph(parse_net(str(net.to_proto())), minicaffe.TEST)
    priors = 38 * 38 * 4 + 19 * 19 * 6 + 10 * 10 * 6
    assert [graph.shapes[f"mbox_{name}"] for name in ("loc", "conf", "priorbox")] == [
        (1, 4 * priors),
        (1, 21 * priors),
        (1, 2, 4 * priors),
    ]
    assert "conv4_3_norm_mbox_loc_flat" in graph.shapes
    assert next(node for node in graph.nodes if node.name == "conv1_1").lr_mults == [0, 0]
