"""The forks' layers, for the tests that every type goes through: (type, settings, bottoms, tops, flowing).

A type may be followed by " of OWNER/NAME". Bottoms are as in layers/test_contract.py.
"""

# ruff: noqa: E501
X, CLIP, FLOW = (2, 4, 5, 6), (2, 3, 4, 5, 6), (2, 2, 5, 6)
LABELS, ROIS = [2, 0, 3], [[0, 0.3, 0.2, 9, 7], [1, 2, 1, 30, 8], [0, 3, 3, 4.5, 4]]
PIXEL_LABELS = [[[[0, 1, 255], [2, 2, 7]]]]
EDGES = [[[[0, 1, 0.3], [0, 0, 1]]]]
MASK = [[[[0, 2], [5, 15]]]]
FILL = 'weight_filler { type: "gaussian" }'
C3D = "kernel_size: 3 kernel_depth: 2 stride: 2 pad: 1"
YOLO3 = "num_classes: 2 num_box: 1 mask: [1, 0] biases: [9, 8, 20, 30] anchors_scale: [16, 8]"


def row(kind, group, settings, bottoms, *tops, flowing=None):
    return kind, f"{group}_param {{ {settings} }}" if group else "", bottoms, list(tops), flowing


# fmt: off
DIFFERENTIABLE = {
    "batch_norm_nvidia": row("BatchNorm", "batch_norm", "scale_bias: true", [X], X),
    "batch_norm_xilinx_frozen": row("BatchNorm of Xilinx/Vitis-AI", "batch_norm", "use_global_stats: true", [X], X),
    "mish": row("Mish", "", "", [X], X),
    "neg_square": row("NegSquare", "", "", [X], X),
    "transpose": row("Transpose", "transpose", "dim: [2, 3, 1, 0]", [X], (5, 6, 4, 2)),
    "flip": row("Flip", "flip", "flip_height: true", [X], X),
    "reverse": row("Reverse", "reverse", "axis: 1", [X], X),
    "reorg": row("Reorg", "reorg", "stride: 2", [(2, 4, 4, 6)], (2, 16, 2, 3)),
    "reorg_reverse": row("Reorg", "reorg", "stride: 2 reverse: true", [X], (2, 1, 10, 12)),
    "tiling": row("Tiling", "tiling", "tile_dim: 2", [X], (2, 1, 10, 12)),
    "auto_crop": row("AutoCrop", "crop", "offset: 1", [X, (2, 1, 3, 3)], (2, 4, 3, 3)),
    "padding": row("Padding", "padding", "pad_beg: 1 pad_end: 2", [X], (2, 4, 8, 9)),
    "padding_crops": row("Padding", "padding", "pad_beg: -1 pad_end: -2", [X], (2, 4, 2, 3)),
    "gather": row("Gather", "", "", [X, (2,)], X, (2,)),
    "prior_box_clustered": row("PriorBoxClustered", "prior_box", "width: 3 height: 4", [X, X], (1, 2, 120)),
    "prior_box_dense": row("PriorBox of sfzhang15/FaceBoxes", "prior_box", "min_size: [32, 64, 128]", [X, X], (1, 2, 2520)),
    "nd_convolution": row("NdConvolution", "convolution", "num_output: 2 kernel_shape { dim: [1, 3, 2] }", [CLIP], (2, 2, 4, 3, 5)),
    "convolution_3d": row("Convolution3D", "convolution3d", f"num_output: 2 {C3D}", [CLIP], (2, 2, 3, 3, 3)),
    "nd_pooling": row("NdPooling", "pooling", "kernel_shape { dim: [3, 2, 2] } stride_shape { dim: [2, 2, 2] }", [CLIP], (2, 3, 2, 3, 3)),
    "pooling_nd_ave": row("Pooling", "pooling", "pool: AVE kernel_size: [3, 3, 2] stride: 2 pad: [1, 1, 0]", [CLIP], (2, 3, 3, 3, 3)),
    "pooling_3d": row("Pooling3D", "pooling3d", C3D, [CLIP], (2, 3, 3, 3, 4)),
    "unit_length": row("Normalize", "normalize", "bp_norm: true", [(3, 4)], (3, 4, 1, 1), (3, 1, 1, 1)),
    "given_weights": row("InnerProduct", "inner_product", "", [(3, 4), (5, 4)], (3, 5)),
    "scaled_copy": row("Eltwise", "eltwise", "coeff: 0.3", [X], X),
    "mean": row("Mean", "mean", "operation: SUBTRACT value: [1, 2] input_scale: 3", [X], X),
    "channel_norm": row("ChannelNorm", "", "", [X], (2, 1, 5, 6)),
    "flow_warp": row("FlowWarp", "", "", [X, FLOW], X),
    "warp_by_flow": row("Warp of NVlabs/PWC-Net", "", "", [X, FLOW], X),
    "warp_by_coordinates": row("Warp of twhui/LiteFlowNet", "", "", [X, FLOW], X),
    "correlation": row("Correlation", "correlation", "kernel_size: 1 pad: 1 max_displacement: 1 stride_1: 2", [X, X], (2, 9, 3, 3)),
    "correlation_subtract": row("Correlation", "correlation", "kernel_size: 3 max_displacement: 1 correlation_type: SUBTRACT", [X, X], (2, 9, 1, 2)),
    "resample": row("Resample", "resample", "height: 3 width: 8", [X], (2, 4, 3, 8)),
    "mask_resize": row("MaskResize", "mask_resize", "output_height: 3 output_width: 9", [X], (2, 4, 3, 9)),
    "mask_pooling": row("MaskPooling", "", "", [X, (2, 1, 5, 6)], X),
    "deformable": row("DeformableConvolution", "deformable_convolution", "num_output: 2 kernel_size: 2 stride: 2 group: 2 deformable_group: 2", [X, (2, 16, 2, 3)], (2, 2, 2, 3)),
    "roi_align": row("ROIAlign", "roi_pooling", "pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 pad_ratio: 0.1", [X, ROIS], (3, 4, 3, 4)),
    "roi_warping": row("ROIWarping", "roi_warping", "pooled_h: 2 pooled_w: 3 spatial_scale: 0.7", [X, ROIS], (3, 4, 2, 3)),
    "lstm_of_ctpn": row("Lstm", "lstm", "num_output: 3", [(4, 2, 5)], (4, 2, 3)),
    "continuation_indicator": row("ContinuationIndicator", "continuation_indicator", "time_step: 3 batch_size: 2", [], (3, 2)),
    "grid": row("Grid", "", "", [X], FLOW),
}
ONLY_TRAINED = {
    "l1_loss": row("L1Loss", "", "", [X, X], ()),
    "end_point_loss": row("L1Loss", "l1_loss", "l2_per_location: true power: 0.4", [FLOW, FLOW], ()),
    "large_margin": row("LargeMarginInnerProduct", "largemargin_inner_product", "num_output: 4 type: QUADRUPLE", [(3, 5), LABELS], (3, 4)),
    "label_specific_add": row("LabelSpecificAdd", "label_specific_add", "bias: -0.3", [(3, 4), LABELS], (3, 4)),
    "softmax_ohem": row("SoftmaxWithLossOHEM", "loss", "ignore_label: 0", [(3, 4), LABELS], (), (3, 4), (3,), flowing=1),
    "smooth_l1_ohem": row("SmoothL1LossOHEM", "", "", [X, X], (), (2, 1, 5, 6), flowing=1),
    "deeplab_loss": row("SoftmaxWithLoss", "softmaxloss", "ignore_label: [255, 7]", [(1, 3, 2, 3), PIXEL_LABELS], ()),
    "seg_accuracy": row("SegAccuracy", "seg_accuracy", "ignore_label: [255, 7]", [(1, 3, 2, 3), PIXEL_LABELS], (1, 1, 1, 3)),
    "eltwise_accuracy": row("EltwiseAccuracy", "", "", [(3, 4), LABELS], ()),
    "balanced_loss": row("SigmoidCrossEntropyLoss of yun-liu/RCF", "", "", [(1, 1, 2, 3), EDGES], ()),
    "ctc_of_one_item": row("CtcLoss", "ctc_loss", "time_step: 6 alphabet_size: 4", [(6, 1, 4), [[1, 1, 0, 3]]], ()),
    "unpooling": row("Unpooling", "unpooling", "kernel_size: 2 stride: 2 unpool_size: 4", [(1, 1, 2, 2), MASK], (1, 1, 4, 4)),
}
ONLY_EXPORTED = [
    row("Insanity", "", "", [X], X),
    row("ExpMax", "", "", [X], X),
    row("InnerProduct", "inner_product", f"num_output: 3 normalize: true {FILL}", [X], (2, 3)),
    row("Downsample", "downsample", "top_height: 3 top_width: 2", [X], (2, 4, 3, 2)),
    row("DecodeBBox", "", "", [(3, 8, 1, 1), (3, 5)], (3, 5, 1, 1)),
    row("ROIPooling", "roi_pooling", "pooled_h: 2 pooled_w: 2 pad_ratio: 0.25", [X, ROIS], (3, 4, 2, 2)),
    row("YoloDetectionOutput", "yolo_detection_output", "num_classes: 2 num_box: 2 biases: [1, 2, 3, 2]", [(1, 14, 3, 4)], ()),
    row("Yolov3DetectionOutput", "yolov3_detection_output", YOLO3, [(2, 7, 2, 2), (2, 7, 4, 4)], ()),
]
# fmt: on
# Their gradients are not derivatives, or their shapes depend on values, or they read files. See forks/.
TESTED_ELSEWHERE = {
    *("AnnotatedData", "BoxAnnotatorOHEM", "BoxGroupOutput", "BoxOutput", "CenterLoss", "DecodeBBox"),
    *("DenseImageData", "DetectionEvaluate", "Downsample", "ExpMax", "FloData", "ImageLabelmapData"),
    *("ImageSegData", "Insanity", "LabelsequenceAccuracy", "MarginInnerProduct", "MatWrite", "MultiBoxLoss"),
    *("ScaleRoute", "VideoData", "YoloDetectionOutput", "Yolov3DetectionOutput"),
}
