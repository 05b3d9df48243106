"""Random nets of BVLC Caffe 1.0's layers: a recipe for each type, with random options."""

import math

from growing_nets import GrowingNet

from minicaffe.proto.caffe_pb2 import TEST


class RandomNet(GrowingNet):
    # What several recipes share

    def multipliers(self):
        return self.pick("", "", "", "param { lr_mult: 0 }", "param { lr_mult: 2 }")

    def window(self, axes, largest, lists=True):
        def sizes(name, field, least, most):
            form = self.pick(
                "one", "one", "sides" if axes == 2 and name else "one", "list" if lists and axes else "one"
            )
            values = [self.between(least, most) for _ in range(max(axes, 2))]
            if form == "sides":
                return f"{name}_h: {values[0]} {name}_w: {values[1]}"
            return f"{field}: {values[:axes] if form == 'list' else values[0]}"

        parts = [sizes("kernel", "kernel_size", 1, largest), sizes("stride", "stride", 1, 3)]
        parts += [sizes("pad", "pad", 0, 2), sizes("", "dilation", 1, 2) if lists else ""]
        return " ".join([parts[0], *(part for part in parts[1:] if self.pick(True, False))])

    def convolution(self, kind, x):
        axis, written = (1, 1) if self.between(0, 5) else self.axis(x)
        channels, size = self.shapes[x][axis], self.shapes[x][axis + 1 :]
        group = self.pick(1, 1, *(g for g in (2, 3, 4, channels) if channels % g == 0))
        settings = f"axis: {written} {self.window(len(size), min(5, *size, 5))}"
        if kind == "Im2col":
            return self.add(kind, [x], f"convolution_param {{ {settings} }}")
        outputs = group * self.pick(1, 2, 3, *(16, 21) * (group < 3))
        settings += f" num_output: {outputs} group: {group} {self.some(None, bias_term=['false'])}"
        bottoms = [x] if self.between(0, 7) else [x, self.like(self.shapes[x], x)]
        return self.add(
            kind, bottoms, f"{self.multipliers()} convolution_param {{ {settings} }}", len(bottoms)
        )

    def broadcast(self, kind, x, extra=""):
        axis, written = self.axis(x)
        count = self.between(0, len(self.shapes[x]) - axis)
        group = f"{kind.lower()}_param"
        if self.pick(True, False):
            return self.add(
                kind, [x], f"{group} {{ axis: {written} num_axes: {self.pick(count, -1)} {extra} }}"
            )
        operand = self.like(self.shapes[x][axis : axis + max(count, 1)], x)
        return self.add(kind, [x, operand], f"{group} {{ axis: {written} {extra} }}")

    def recurrent(self, kind, x, states):
        steps, streams, size = self.shapes[x][0], self.shapes[x][1], self.between(1, 5)
        bottoms = [x, self.fed((steps, streams), 2)]
        bottoms += [self.like((streams, 3), x)] if self.pick(True, False) else []
        exposed = [self.fed((1, streams, size)) for _ in range(states * self.pick(0, 1))]
        settings = f"recurrent_param {{ num_output: {size} expose_hidden: {int(bool(exposed))} }}"
        return self.add(kind, bottoms + exposed, settings, 1 + len(exposed))[:1]

    def loss(self, kind, bottoms, settings=""):
        self.add(kind, bottoms, f"{settings} {self.some(None, loss_weight=[0.5, 3])}")

    def labelled(self, x):
        """An axis of classes as it is written, how many there are, and labels for it."""
        axis, written = self.axis(x, 1)
        shape = self.shapes[x]
        return (
            written,
            shape[axis],
            self.fed(shape[:axis] + self.pick((), (1,)) + shape[axis + 1 :], shape[axis]),
        )

    def normalization(self, **more):
        modes = ["FULL", "VALID", "BATCH_SIZE", "NONE"]
        return self.some("loss_param", ignore_label=[0, 1, 255], normalization=modes, **more)

    def squashed(self, x):
        return self.add("Sigmoid", [x])

    # The recipes

    def Convolution(self, x):
        return self.convolution("Convolution", x)

    def Deconvolution(self, x):
        return self.convolution("Deconvolution", x)

    def Im2col(self, x):
        return self.convolution("Im2col", x)

    def InnerProduct(self, x):
        options = self.some(None, axis=[self.axis(x)[1]], bias_term=["false"], transpose=["true"])
        settings = f"inner_product_param {{ num_output: {self.pick(1, 3, 8, 70)} {options} }}"
        return self.add("InnerProduct", [x], f"{self.multipliers()} {settings}")

    def Pooling(self, x):
        window = self.window(2, 4, lists=False) if self.between(0, 5) else "global_pooling: true"
        method = self.pick("MAX", "AVE")
        tops = 1 + (method == "MAX" and not self.between(0, 4))
        return self.add("Pooling", [x], f"pooling_param {{ pool: {method} {window} }}", tops)[:1]

    def SPP(self, x):
        settings = f"pyramid_height: {self.between(1, 3)} pool: {self.pick('MAX', 'AVE')}"
        return self.add("SPP", [x], f"spp_param {{ {settings} }}")

    def LRN(self, x):
        options = {"local_size": [1, 3, 7], "alpha": [0.1, 3], "beta": [0.5, 1.2], "k": [2]}
        return self.add("LRN", [x], self.some("lrn_param", norm_region=["WITHIN_CHANNEL"], **options))

    def BatchNorm(self, x):
        options = {"use_global_stats": ["true", "false"], "moving_average_fraction": [0.5], "eps": [0.01]}
        tops = self.add("BatchNorm", [x], self.some("batch_norm_param", **options))
        if self.pick(True, False):
            tops = self.ReLU(*self.add("Scale", tops, self.some("scale_param", bias_term=["true"])))
        return tops

    def Scale(self, x):
        return self.broadcast("Scale", x, self.some(None, bias_term=["true"]))

    def Bias(self, x):
        return self.broadcast("Bias", x)

    def ReLU(self, x):
        return self.add(
            "ReLU",
            [x],
            self.pick(*[""] * 5, "propagate_down: false ")
            + self.some("relu_param", negative_slope=[0.1, -0.5, 2]),
        )

    def PReLU(self, x):
        return self.add("PReLU", [x], self.some("prelu_param", channel_shared=["true"]))

    def Activation(self, x):
        kinds = ["Sigmoid", "TanH", "AbsVal", "BNLL", "ELU", *["Dropout"] * (self.phase == TEST)]
        return self.add(self.pick(*kinds), [x], self.some("elu_param", alpha=[0.5, 2]))

    def Power(self, x):
        options = self.some("power_param", power=[0, 0.5, 2, 3, -1], scale=[0, 0.5, 2], shift=[0.25, 1])
        return self.add("Power", self.squashed(x), options)

    def Exp(self, x):
        options = self.some("exp_param", base=[0.5, 1, 10], scale=[-1, 0.3], shift=[-0.5])
        return self.add("Exp", self.squashed(x), options)

    def Log(self, x):
        options = self.some(None, base=[0.5, 10], scale=[0.3, 2])
        return self.add("Log", self.squashed(x), f"log_param {{ shift: 0.1 {options} }}")

    def Threshold(self, x):
        self.add("Threshold", [x], self.some("threshold_param", threshold=[0.3]))

    def Softmax(self, x):
        return self.add("Softmax", [x], self.some("softmax_param", axis=[self.axis(x)[1]]))

    def MVN(self, x):
        return self.add(
            "MVN", [x], self.some("mvn_param", normalize_variance=["false"], across_channels=["true"])
        )

    def Eltwise(self, x):
        bottoms = [x, *(self.like(self.shapes[x]) for _ in range(self.between(1, 2)))]
        coefficients = f"coeff: {[self.pick(1, -1, 0.3) for _ in bottoms]}"
        settings = self.pick("", coefficients, "operation: MAX", "operation: PROD")
        stops = self.some(None, propagate_down=[str([True] + [False] * (len(bottoms) - 1)).lower()])
        return self.add("Eltwise", bottoms, f"{self.pick('', '', stops)} eltwise_param {{ {settings} }}")

    def Reduction(self, x):
        options = {"operation": ["ASUM", "SUMSQ", "MEAN"], "axis": [self.axis(x)[1]], "coeff": [-0.1, 2]}
        return self.add("Reduction", [x], self.some("reduction_param", **options))

    def ArgMax(self, x):
        options = {"top_k": [2, 3, 20], "axis": [self.axis(x)[1]], "out_max_val": ["true"]}
        self.add("ArgMax", [x], self.some("argmax_param", **options))

    def Concat(self, x):
        (axis, written), shape = self.axis(x), self.shapes[x]
        sizes = [self.pick(shape[axis], 1, 3) for _ in range(self.between(0, 2))]
        others = [self.like((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
        settings = self.pick(f"axis: {written}", f"concat_dim: {axis}")
        return self.add("Concat", [x, *others], f"concat_param {{ {settings} }}")

    def Slice(self, x):
        axis, written = self.axis(x)
        points = sorted({self.between(1, self.shapes[x][axis] - 1) for _ in range(self.between(0, 2))})
        settings = f"{self.pick(f'axis: {written}', f'slice_dim: {axis}')} slice_point: {points}"
        return self.add(
            "Slice", [x], f"slice_param {{ {settings} }}", len(points) + 1 if points else self.between(1, 3)
        )

    def Split(self, x):
        return self.add("Split", [x], tops=self.between(1, 3))

    def Flatten(self, x):
        axis, written = self.axis(x)
        return self.add(
            "Flatten", [x], self.some("flatten_param", axis=[written], end_axis=[self.axis(x, axis)[1]])
        )

    def Reshape(self, x):
        dims = self.pick([-1], [0, -1], [0, 0, -1, 1], [0, -1, 2], [1], [1, -1], [-1, 0], [], [0, 1, -1, 0])
        options = self.some(None, axis=[0, 1, 2, -1, -2], num_axes=[0, 1, 2])
        return self.add("Reshape", [x], f"reshape_param {{ shape {{ dim: {dims} }} {options} }}")

    def Tile(self, x):
        return self.add("Tile", [x], f"tile_param {{ axis: {self.axis(x)[1]} tiles: {self.between(1, 3)} }}")

    def Crop(self, x):
        (axis, written), shape = self.axis(x), self.shapes[x]
        kept = [self.between(1, size) for size in shape]
        offsets = [self.between(0, size - part) for size, part in zip(shape, kept)][axis:]
        settings = f"axis: {written} offset: {self.pick(offsets, [min(offsets, default=0)], [])}"
        return self.add("Crop", [x, self.fed(kept)], f"crop_param {{ {settings} }}")

    def BatchReindex(self, x):
        return self.add("BatchReindex", [x, self.fed([self.between(1, 6)], self.shapes[x][0])])

    def Embed(self, x):
        settings = f"input_dim: 7 num_output: {self.shapes[x][-1]} {self.some(None, bias_term=['false'])}"
        return self.add("Embed", [self.fed(self.shapes[x][:-1], 7)], f"embed_param {{ {settings} }}")

    def Filter(self, x):
        self.add("Filter", [x, self.fed(self.shapes[x][:1] + self.pick((), (1,)), 3)])

    def Silence(self, x):
        self.add("Silence", self.squashed(x), tops=0)

    def LSTM(self, x):
        return self.recurrent("LSTM", x, 2)

    def RNN(self, x):
        return self.recurrent("RNN", x, 1)

    def LSTMUnit(self, x):
        [c] = self.add("Reshape", [x], "reshape_param { shape { dim: 1 } num_axes: 0 }")
        [c] = self.add("Flatten", [c], "flatten_param { axis: 2 }")
        _, streams, size = self.shapes[c]
        return self.add(
            "LSTMUnit", [c, self.learned((1, streams, 4 * size)), self.fed((1, streams), 2)], tops=2
        )

    def Accuracy(self, x):
        axis, _, labels = self.labelled(x)
        options = self.some(None, top_k=[2], ignore_label=[255])
        noisy = self.add("Eltwise", [x, self.fed(self.shapes[x])])  # Caffe's releases differ on ties
        self.add(
            "Accuracy", [*noisy, labels], f"accuracy_param {{ axis: {axis} {options} }}", self.pick(1, 2)
        )

    def SoftmaxWithLoss(self, x):
        axis, _, labels = self.labelled(x)
        settings = f"softmax_param {{ axis: {axis} }} {self.normalization(normalize=['true', 'false'])}"
        self.loss("SoftmaxWithLoss", [x, labels], settings)

    def InfogainLoss(self, x):
        axis, classes, labels = self.labelled(x)
        settings = f"infogain_loss_param {{ axis: {axis} }} {self.normalization()}"
        self.loss("InfogainLoss", [x, labels, self.fed((classes, classes))], settings)

    def SigmoidCrossEntropyLoss(self, x):
        settings = self.normalization(normalize=["true", "false"])
        self.loss("SigmoidCrossEntropyLoss", [x, self.fed(self.shapes[x], 2)], settings)

    def EuclideanLoss(self, x):
        shape = self.shapes[x]
        self.loss("EuclideanLoss", [x, self.like(self.pick(shape, (shape[0], math.prod(shape[1:]))), x)])

    def HingeLoss(self, x):
        labels = self.fed(self.shapes[x][:1], math.prod(self.shapes[x][1:]))
        self.loss("HingeLoss", [x, labels], self.some("hinge_loss_param", norm=["L2"]))

    def MultinomialLogisticLoss(self, x):
        labels = self.fed(self.shapes[x][:1], math.prod(self.shapes[x][1:]))
        self.loss("MultinomialLogisticLoss", [*self.squashed(x), labels])

    def ContrastiveLoss(self, x):
        [a] = self.add("Flatten", [x])
        options = self.some("contrastive_loss_param", margin=[3, 50], legacy_version=["true"])
        self.loss(
            "ContrastiveLoss", [a, self.learned(self.shapes[a]), self.fed(self.shapes[a][:1], 2)], options
        )
