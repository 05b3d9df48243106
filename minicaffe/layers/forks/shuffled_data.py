"""The Data layer, shuffled."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from minicaffe.data import datums
from minicaffe.data.order import Order
from minicaffe.layers.data import Data
from minicaffe.layers.registry import variant
from minicaffe.proto.caffe_pb2 import LayerParameter


def _shuffles(spec: LayerParameter) -> bool:
    return spec.data_param.shuffle or spec.data_param.shuffle_pool_size > 1


@variant("Data", "NVIDIA/caffe", "intel/caffe", "Cysu/caffe", possible=_shuffles, certain=_shuffles)
class ShuffledData(Data):
    """With `shuffle`, or a `shuffle_pool_size` above 1, each epoch has the records in a new order."""

    @property
    def has_random_order(self) -> bool:
        return True

    @cached_property
    def order(self) -> Order:
        return Order(len(self.database), True, self.context.seed, self.database.run_length)

    def batch(self, number: int) -> list[np.ndarray]:
        records = self.database.pick(self.share(self.order, 0, number).tolist())
        items, labels = datums.unpack(records, self.transform.decoded_channels)
        return [self.transformed(items, number), labels]
