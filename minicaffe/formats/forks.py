"""What to say of a type or a field that minicaffe lacks: which fork has it, or what it may be a typo of."""

from __future__ import annotations

from collections.abc import Iterable

from minicaffe.errors import CaffeError, did_you_mean, near_misses

# Types, and fields as MESSAGE.FIELD, that public nets use. A type also stands for its *_param message.
LACKING = {
    "CMU-Perceptual-Computing-Lab/caffe_train": "CPMData CpmTransform",
    "Huangying-Zhan/Depth-VO-Feat": "AbsLoss InverseWarping PinHole",
    "HyeonwooNoh/caffe": "WindowSegData",
    "LisaAnne/lisa-caffe-public": "Transformation.flow ImageData.min_height ImageData.min_width "
    "Eltwise.coeff_blob",
    "MhLiao/TextBoxes_plusplus": "DetectionOutput.use_polygon PriorBox.denser_prior_boxes",
    "NVIDIA/caffe": "DetectNetTransformation Transformation.img_rand_resize_lower "
    "Transformation.img_rand_resize_upper Transformation.vertical_stretch_lower "
    "Transformation.vertical_stretch_upper Transformation.horizontal_stretch_lower "
    "Transformation.horizontal_stretch_upper",
    "SeokjuLee/VPGNet": "DriveData",
    "ShenghaiRong/caffe_srgan": "GANLoss Convolution.gen_mode Convolution.dis_mode Scale.gen_mode "
    "Scale.dis_mode InnerProduct.dis_mode",
    "Xilinx/Vitis-AI": "Layer.fixed_param ConvolutionBNFixed ConvolutionFixed DeephiResize FixedNeuron "
    "GSTiling Recall SegmentPixelIOU",
    "eric612/Caffe-YOLOv3-Windows": "RegionLoss Yolov3 AnnotatedData.yolo_data_type "
    "AnnotatedData.yolo_data_jitter",
    "facebookarchive/C3D": "Deconvolution3D VideoSegmentationData VideoWithVoxelTruthData VoxelSoftmax "
    "VoxelSoftmaxLoss",
    "foss-for-synopsys-dwc-arc-processors/synopsys-caffe": "YoloV2Loss Convolution.pad_l Convolution.pad_r "
    "Convolution.pad_t Convolution.pad_b Pooling.pad_l Pooling.pad_r Pooling.pad_t Pooling.pad_b",
    "happynear/caffe-windows": "ChannelScale FocalLoss GlobalLSEMargin MultiLabelImageData "
    "Accuracy.min_is_better UnitLength.fix_gradient CenterLoss.distance_type",
    "intel/caffe": "EvalDetection Layer.quantization_param",
    "lmb-freiburg/flownet2": "CustomData DataAugmentation FlowAugmentation GenerateAugmentationParameters "
    "LpqLoss Mean.file",
    "openvinotoolkit/training_toolbox_caffe": "AnchorEmbeddingExtractor DetectionOutputExtended GRN "
    "ScaleFilter Loss.adaptive_weighting Loss.gamma Loss.max_entropy_weight Loss.max_weight Loss.min_weight "
    "Loss.scale",
    "pmgysel/caffe": "ConvolutionRistretto",
    "tidsp/caffe-jacinto": "Net.quantize",
    "xialuxi/arcface-caffe": "AdaCosAddmScale CosinAddm NormL2",
    "yjxiong/caffe": "SegData",
    "zhaoweicai/cascade-rcnn": "BboxAccuracy DetectionData DetectionGroupAccuracy DetectionGroupLoss "
    "EvalData FrcnnOutput ProposalTarget",
    "zhaoweicai/mscnn": "DetectionAccuracy DetectionLoss ImageGtData",
}
PLUGINS = "a plug-in can add it: see --plugin, and Extending in the manual"
_CLOSE = 0.8  # a fork's names are often like ours, as Flip is like Clip
_CLOSEST = 0.9  # for a slip in the suffix itself


class Unknown(CaffeError):
    """A type or a field that minicaffe lacks. `check` reads on past it, and names it once."""


def _plain(name: str) -> str:
    """Alike for FocalLoss, FOCAL_LOSS and focal_loss_param."""
    return name.removesuffix("_param").replace("_", "").lower()


_FORK_OF = {_plain(name): fork for fork, names in LACKING.items() for name in names.split()}


def cure_for(name: str, known: Iterable[str], owner: str = "") -> str:
    """For an unknown type, or an unknown field of the message `owner`."""
    fork = _FORK_OF.get(_plain(f"{owner.removesuffix('Parameter')}.{name}")) or _FORK_OF.get(_plain(name))
    if fork:
        return f"the fork {fork} has it, and minicaffe does not; {PLUGINS}"
    # The suffix that messages share would make any two of them seem alike.
    stem = name.removesuffix("_param")
    alike = [
        each
        for each in known
        if each == f"{name}_param"
        or near_misses(stem, [each.removesuffix("_param")], _CLOSE)
        or near_misses(name, [each], _CLOSEST)
    ]
    return did_you_mean(name, alike, 0) or f"it may be from a fork of Caffe; {PLUGINS}"
