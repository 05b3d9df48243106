"""Forward passes that repeat the one before on new data, as in serving a model on the CPU.

Between the kernels of a small net, Python takes longer than they do. So once the weights and the input
shapes have stood still for a pass, the kernel calls of each run of `repeatable` layers are recorded, and
from then on played back into the same arrays. Other layers run as usual.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from minicaffe.backends.cpu.recording import Calls, Recorder
from minicaffe.backends.cpu.strided import copy
from minicaffe.backends.ops import Array
from minicaffe.blob import Slot
from minicaffe.engine.fusion import Step, nodes_of

if TYPE_CHECKING:
    from minicaffe.engine.engine import Engine

LARGEST_ENTRY = 1 << 20  # values; copying more into a stretch would cost more than it saves


@dataclass
class Stretch:
    start: int  # its first node
    entries: list[tuple[Slot, np.ndarray]] = field(default_factory=list)  # from outside, copied in
    calls: Calls = field(default_factory=list)
    tops: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)  # by blob: writer, value


class Repeater:
    def __init__(self, engine: Engine) -> None:
        self._params = [blob for blobs in engine.params for blob in blobs]
        self._inputs = [
            engine.blobs[i] for node in engine.graph.nodes if not node.bottoms for i in node.top_ids
        ]
        self._setting: Any = None
        self._program: list[Step | Stretch] = []

    def forward(self, engine: Engine) -> Array | float:
        """A whole forward pass. A parameter's version changes in each pass while a view of it is alive."""
        setting = [blob.data_slot.version for blob in self._params], [blob.shape for blob in self._inputs]
        if setting != self._setting:
            self._setting, self._program = setting, []
            return engine.forward_range(0, len(engine.graph.nodes) - 1)
        return self._play(engine) if self._program else self._record(engine)

    def _record(self, engine: Engine) -> Array | float:
        recorder, loss = Recorder(), 0.0
        program: list[Step | Stretch] = []
        owned: set[Slot] = set()  # those that hold one of the program's arrays
        for step in engine.forward_steps(0, len(engine.graph.nodes) - 1):
            nodes = nodes_of(step)
            slots = dict.fromkeys(engine.blobs[index].data_slot for index in nodes[0].bottom_ids)
            entering = [slot for slot in slots if slot not in owned]
            tops = {index: engine.blobs[index].data_slot for index in nodes[-1].top_ids}
            if sum(slot.get(engine.ops).size for slot in entering) > LARGEST_ENTRY or not all(
                node.layer.repeatable and not any(node.loss_weights) for node in nodes
            ):
                loss = loss + engine.forward_step(step)
                program.append(step)
                owned.difference_update(tops.values())
                continue
            stretch = program[-1] if program else None
            if not isinstance(stretch, Stretch):
                program.append(stretch := Stretch(nodes[0].index))
            for slot in entering:
                slot.set(engine.ops, np.array(slot.get(engine.ops), order="K"))
                stretch.entries.append((slot, slot.get(engine.ops)))
            with recorder.into(stretch.calls):
                engine.forward_step(step)
            stretch.tops.update(
                (index, (nodes[-1].index, slot.get(engine.ops))) for index, slot in tops.items()
            )
            owned.update(entering, tops.values())
        self._program = program
        return loss

    def _play(self, engine: Engine) -> Array | float:
        ops, blobs, writers, loss = engine.ops, engine.blobs, engine.writers, 0.0
        for part in self._program:
            if not isinstance(part, Stretch):
                loss = loss + engine.forward_step(part)
                continue
            for slot, entry in part.entries:
                value = np.asarray(slot.get(ops))
                if value.shape != entry.shape:  # the data decided it, as a detector's boxes do
                    engine.break_routine()
                    return loss + engine.forward_range(part.start, len(engine.graph.nodes) - 1)
                copy(entry, value)
            for function, arguments in part.calls:
                function(*arguments)
            for index, (writer, value) in part.tops.items():
                writers[index] = writer
                blobs[index].data_slot.refresh(ops, value)
        return loss
