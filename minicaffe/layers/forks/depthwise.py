"""The two depthwise convolutions of MobileNet's ports."""

from __future__ import annotations

from minicaffe.layers.convolution import Convolution
from minicaffe.layers.registry import register


@register("DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """Convolution under another name. It reads `group` as Convolution does."""


@register("ConvolutionDepthwise")
class ConvolutionDepthwise(Convolution):
    """A convolution with one filter for each input channel, whatever `group` and `num_output` say."""

    def outputs_and_groups(self, channels: int) -> tuple[int, int]:
        if not channels:
            raise self.error("bottom.0", "the bottom has no channels")
        return channels, channels
