"""A net's parameter blobs: filled, loaded, shared and saved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.blob import Blob, BlobVec
from minicaffe.errors import CaffeError, near_misses, quoted, shape_text
from minicaffe.formats.blobs import blob_to_array
from minicaffe.formats.weights import SavedLayer, StoredLayer
from minicaffe.graph import Graph, Node
from minicaffe.graph.params import lacks_filler, starts_as_intended
from minicaffe.layers.fillers import fill
from minicaffe.log import HEADLINE, logger
from minicaffe.proto.caffe_pb2 import TEST, FillerParameter
from minicaffe.synced_array import PARAMETER_CHANGES, Later

RENAME = "to learn this layer afresh, rename it; to load it, restore the shape that it was trained with"


def _fits(stored: Shape, wanted: Shape) -> bool:
    """Axes of size 1 do not change the order of the values, and old files pad with them."""
    return [n for n in stored if n != 1] == [n for n in wanted if n != 1]


def _could_load(node: Node, layer: StoredLayer) -> bool:
    """Whether the stored layer has weights of the node's size, so that only a name keeps them apart."""
    return layer.blobs[0] is not None and _fits(layer.blobs[0].shape, node.params[0].shape)


def _is_head(nodes: Sequence[Node], absent: Sequence[Node]) -> bool:
    """Whether the `absent` layers are written to be trained from fillers, and feed no trained layer."""
    lacking = {node.index for node in absent}
    reached = set(lacking)
    for node in nodes:
        if node.index not in lacking and any(source in reached for source, _ in node.sources):
            if node.params and not starts_as_intended(node):
                return False
            reached.add(node.index)
    return any(len(node.params[0].shape) > 1 for node in absent) and not any(map(lacks_filler, absent))


def _listing(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(quoted, names[:most])) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )


class Parameters:
    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self.graph = graph
        self.blobs: list[BlobVec] = []  # for each node
        self._owners: list[tuple[Node, int]] = []
        self._supplied: set[int] = set()  # the slots, by id, that a file or another net has filled
        self._seed = graph.seed
        self._absent: list[Node] = []  # from the latest weights file, which is `_source`
        self._source = ""
        self._spare: list[str] = []  # the layers of that file that matched none of ours
        self._has_new_head = False  # the absent layers are there to be trained, and none is misnamed
        self._warned = False  # of the new head
        for node in graph.nodes:
            self.blobs.append(BlobVec())
            made = None if node.layer.script is None else node.layer.script.blobs
            for place, param in enumerate(node.params):
                owner, slot = node.owners[place]
                if (owner, slot) != (node.index, place):
                    shared = self.blobs[owner][slot]
                    blob = Blob(
                        shared.data_slot,
                        shared.diff_slot,
                        None if shared.shape == param.shape else param.shape,
                    )
                else:
                    blob = made[place] if made else Blob.blank(param.shape, dtype, is_param=True)
                    self._owners.append((node, place))
                    if param.filler is not None:  # put off, because a weights file often replaces it
                        blob.data_slot.defer(Later(self._filler(owner, slot)), None, param.shape)
                self.blobs[-1].append(blob)
            if made:
                made[:] = self.blobs[-1]  # some may be another layer's
                self.blobs[-1] = made
            if node.spec.blobs:
                arrays: list[np.ndarray | None] = list(map(blob_to_array, node.spec.blobs))
                self._write(self._checked(node, arrays, "its definition"))

    @property
    def learnable(self) -> list[tuple[Node, int, Blob]]:
        """The owners, frozen or not, in Caffe's order. A script may have put other blobs in their places."""
        return [(node, place, self.blobs[node.index][place]) for node, place in self._owners]

    def _filler(self, index: int, place: int) -> Callable[[], np.ndarray]:
        param, seed = self.graph.nodes[index].params[place], [self._seed, index, place]
        return lambda: fill(param.filler or FillerParameter(), param.shape, np.random.default_rng(seed))

    def _checked(
        self, node: Node, arrays: list[np.ndarray | None], source: str
    ) -> list[tuple[Blob, np.ndarray]]:
        blobs = self.blobs[node.index]
        try:
            arrays = node.layer.from_stored(arrays)
        except CaffeError as error:
            raise self.graph.blame(node, error) from None
        arrays = arrays + [None] * (len(blobs) - len(arrays))
        absent = [
            i for i, a in enumerate(arrays[: len(blobs)]) if a is None and node.owners[i] == (node.index, i)
        ]
        if absent or len(arrays) > len(blobs):
            message = (
                f"it has {len(blobs)} blobs, but {source} has {sum(a is not None for a in arrays)} for it"
            )
            raise self.graph.blame(node, CaffeError(message, help=f"check bias_term; {RENAME}"))
        pairs = [(blob, array) for blob, array in zip(blobs, arrays) if array is not None]
        for blob, array in pairs:
            is_loose = not node.spec.strict_dim and array.size == blob.count
            if not (is_loose or _fits(array.shape, blob.shape)):
                ours, theirs = shape_text(blob.shape), shape_text(array.shape)
                message = f"blob {blobs.index(blob)} is {ours}, but in {source} it is {theirs}"
                raise self.graph.blame(node, CaffeError(message, help=RENAME))
        return pairs

    def _write(self, pairs: list[tuple[Blob, np.ndarray]]) -> None:
        for blob, array in pairs:
            blob.data_slot.write(array.reshape(blob.data_slot.shape))
            self._supplied.add(id(blob.data_slot))

    def _namesakes(
        self, names: Sequence[str], has_blobs: Sequence[bool]
    ) -> Iterator[tuple[int, Node | None]]:
        """Pair another net's layers with ours. Where a name repeats, those with blobs pair up in order."""
        ours: dict[str, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            ours[node.name].append(node)
        with_blobs = {name for name, has in zip(names, has_blobs) if has}
        seen: dict[str, int] = defaultdict(int)
        for index, name in enumerate(names):
            candidates = [node for node in ours.get(name, ()) if node.params] or ours.get(name, [])
            if has_blobs[index] or name not in with_blobs:
                yield index, candidates[seen[name]] if seen[name] < len(candidates) else None
                seen[name] += 1

    def load(self, stored: Sequence[StoredLayer], source: str) -> None:
        """Copy in the layers that match by name. If any does not fit, nothing changes."""
        pairs, loaded, spare = [], [], []
        for index, node in self._namesakes([s.name for s in stored], [bool(s.blobs) for s in stored]):
            if node is None:
                logger.info("Ignoring source layer %s", stored[index].name)
                spare += [stored[index]] * bool(stored[index].blobs)
            elif found := self._checked(node, stored[index].blobs, source):
                pairs += found
                loaded.append(node.name)
        unused = [layer.name for layer in spare]
        if self.learnable and not pairs:
            names = list(dict.fromkeys(node.name for node, _, _ in self.learnable))
            message = f"{source} has weights for none of this net's layers, which are {_listing(names)}"
            raise CaffeError(
                message,
                help=f"the file's layers are {_listing(unused)}" if spare else "the file holds no weights",
            )
        self._write(pairs)
        fresh = [node for node in self.graph.nodes if not self._is_supplied(node)]
        if fresh:
            logger.info("Loaded from %s: %s", source, _listing(loaded, 1000), extra=HEADLINE)
            logger.info(
                "Not in that file, so left as they are: %s",
                _listing([node.name for node in fresh], 1000),
                extra=HEADLINE,
            )
        self._note_absent(source, unused)
        misnamed = any(_could_load(node, layer) for node in self._absent for layer in spare)
        self._has_new_head = not misnamed and _is_head(self.graph.nodes, self._absent)

    def expect_from(self, other: Parameters, source: str) -> None:
        """Treat `other`, whose weights this net shares, as its weights file."""
        ours = {node.name for node in self.graph.nodes}
        self._note_absent(source, [n.name for n in other.graph.nodes if n.params and n.name not in ours])
        self._absent = [node for node in self._absent if node.layer.script is None]  # which fills its own

    def _note_absent(self, source: str, spare: list[str]) -> None:
        self._source, self._spare, self._has_new_head, self._warned = source, spare, False, False
        if self.graph.phase == TEST:
            self._absent = [
                n for n in self.graph.nodes if not (self._is_supplied(n) or starts_as_intended(n))
            ]

    def _is_supplied(self, node: Node) -> bool:
        return all(id(blob.data_slot) in self._supplied for blob in self.blobs[node.index])

    def _is_untouched(self, node: Node) -> bool:
        """Whether the layer still holds what its fillers gave."""
        return not self._is_supplied(node) and all(
            np.array_equal(blob.data_slot.peek(), self._filler(*owner)())
            for blob, owner in zip(self.blobs[node.index], node.owners)
        )

    def require_loaded(self, start: int = 0, end: int = 1 << 30, allow_new_head: bool = False) -> None:
        """Raise if a TEST net would run layers that its weights file lacked, and nobody has set since.

        With `allow_new_head` an untrained head gets a warning, since scripts run one before they fine-tune.
        """
        if not self._absent or (allow_new_head and self._warned):
            return
        self._absent = [
            node for node in self._absent if not start <= node.index <= end or self._is_untouched(node)
        ]
        if missing := [node for node in self._absent if start <= node.index <= end]:
            message = f"{self._source} has no weights for {_listing([node.name for node in missing])}"
            if allow_new_head and self._has_new_head:
                warning = CaffeError(f"{message}, so what they give is untrained", field=("name",))
                logger.warning("%s", self.graph.blame(missing[0], warning).render("warning"))
                self._warned = True
                return
            alike = [name for node in missing[:8] for name in near_misses(node.name, self._spare)]
            cure = "give the layers the names that they have there, or set their weights through net.params"
            if self._spare:
                cure += f"; unused there: {_listing(list(dict.fromkeys(alike + self._spare)))}"
            raise self.graph.blame(missing[0], CaffeError(message, help=cure, field=("name",)))

    def share(self, other: Parameters) -> None:
        """Use the data, not the diffs, of `other`'s layers of the same names."""
        nodes, replaced = other.graph.nodes, {}
        for index, node in self._namesakes([n.name for n in nodes], [bool(n.params) for n in nodes]):
            if node is None:
                continue
            ours, theirs = (
                [blob.shape for blob in p.blobs[i]] for p, i in ((self, node.index), (other, index))
            )
            if ours != theirs:
                shown = [", ".join(map(shape_text, shapes)) or "none" for shapes in (ours, theirs)]
                message = f"its blobs ({shown[0]}) differ from those that it is to share ({shown[1]})"
                raise self.graph.blame(
                    node, CaffeError(message, help="give both nets inputs of the same size")
                )
            for blob, source in zip(self.blobs[node.index], other.blobs[index]):
                replaced[id(blob.data_slot)] = source.data_slot
        for blob in (blob for blobs in self.blobs for blob in blobs if id(blob.data_slot) in replaced):
            blob.data_slot = replaced[id(blob.data_slot)]
            PARAMETER_CHANGES.note()
            self._supplied.add(id(blob.data_slot))

    def saved(self, with_diffs: bool = False) -> list[SavedLayer]:
        return [
            SavedLayer(
                node.spec,
                [blob.data_slot.peek().reshape(blob.shape) for blob in blobs],
                [blob.diff_slot.peek().reshape(blob.shape) for blob in blobs] if with_diffs else None,
                [owner == (node.index, place) for place, owner in enumerate(node.owners)],
            )
            for node, blobs in zip(self.graph.nodes, self.blobs)
        ]
