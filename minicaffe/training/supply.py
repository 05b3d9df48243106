"""The data for a net that has no data layer: which items train it, and which test it."""

from __future__ import annotations

from collections.abc import Sequence

from minicaffe.backends.ops import Shape
from minicaffe.data import feed
from minicaffe.data.datasets import Dataset
from minicaffe.errors import quoted
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter
from minicaffe.training.options import Options

HOLDOUT = 0.1
_FEWEST_TO_SPLIT = 20


class Supply:
    """`paths` has the place of each phase that is fed, where None is the bundled sample."""

    def __init__(self, options: Options, tops: Sequence[str], phases: Sequence[int]) -> None:
        self.tops = tops
        self.paths: dict[int, str | None] = {phases[0]: options.data}
        self.whole = feed.describe(options.data, phases[0], tops)
        self.holdout = 0.0
        if TEST in phases[1:]:
            if options.test_data is not None:
                self.paths[TEST] = options.test_data
            elif feed.has_test_split(options.data):
                self.paths[TEST] = options.data
            elif options.holdout or (options.holdout is None and self.whole.items >= _FEWEST_TO_SPLIT):
                self.paths[TEST], self.holdout = options.data, options.holdout or HOLDOUT
        self.items: dict[int, int] = {}
        self.classes: int | None = None

    def cut_to(self, classes: int | None) -> None:
        """Count each phase's items, for a net that tells that many classes apart."""
        self.classes = classes
        for phase, path in self.paths.items():
            self.items[phase] = feed.describe(path, phase, self.tops, classes, self.holdout).items

    def dataset(self, phase: int) -> Dataset:
        return feed.dataset_of(self.paths[phase], phase, self.tops, self.whole.names)

    def layer(self, phase: int, batch_size: int, shapes: Sequence[Shape | None]) -> LayerParameter:
        path, names = self.paths[phase], self.whole.names
        return feed.source_layer(
            path, self.tops, batch_size, phase, shapes, self.classes, names, self.holdout
        )

    def note(self) -> str:
        names = self.whole.names if next(iter(self.paths.values())) else []
        if not names:
            return self._split()
        listed = ", ".join(map(quoted, names[:10])) + ", ..." * (len(names) > 10)
        return f"{self._split()} The {len(names):,} classes, from 0, are {listed}."

    def _split(self) -> str:
        phase, path = next(iter(self.paths.items()))
        uses: dict[int, str] = {TRAIN: "to train on", TEST: "to test on"}
        counts = " and ".join(f"{count:,} {uses[each]}" for each, count in self.items.items())
        if path is None:
            cut = self.classes and self.classes < self.whole.classes
            kinds = f", from its first {self.classes} classes" if cut else ""
            return (
                f"No --data was given, so using the bundled sample of Fashion-MNIST images: {counts}{kinds}."
            )
        if self.holdout:
            return (
                f"Split the items of {quoted(path)} into {counts}; --test-data gives a test set of its own."
            )
        places = " and ".join(map(quoted, dict.fromkeys(self.paths.values())))
        untested = ", and none to test on" * (TEST not in self.paths)
        return f"Using the items of {places}: {counts}{untested}."
