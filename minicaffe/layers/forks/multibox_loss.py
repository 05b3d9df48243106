"""SSD's loss."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import positive
from minicaffe.layers.forks import boxes
from minicaffe.layers.forks.detection_output import prior_count
from minicaffe.layers.forks.ground_truth import CLASS, CORNERS, DIFFICULT, IMAGE, need_rows, true_boxes
from minicaffe.layers.registry import register
from minicaffe.layers.softmax import SMALLEST_FLOAT, normalization, normalizer
from minicaffe.proto.caffe_pb2 import LossParameter
from minicaffe.proto.caffe_pb2 import MultiBoxLossParameter as Settings

UNMATCHED, IGNORED = -1, -2
LEAST_OVERLAP = 1e-6  # for any match
LEAST_AREA = 1e-5  # for a box to survive suppression


class Targets(NamedTuple):
    """What one image's predictions are held to."""

    priors: np.ndarray  # of the matches
    locations: np.ndarray  # which of its prior's sets of offsets each match uses
    errors: np.ndarray  # of those offsets
    scored: np.ndarray  # the priors whose scores count
    labels: np.ndarray  # their classes; -1 for none at all


@register("MultiBoxLoss")
class MultiBoxLoss(Layer):
    """(`loc_weight` times the offsets' loss + the scores' loss) / the number of matches. From SSD.

    The bottoms are offsets, scores before softmax, priors, and labels as AnnotatedData gives them. Each true
    box is matched to its best prior, and each other prior to its best box if they overlap by
    `overlap_threshold`. Of the rest, MAX_NEGATIVE counts the `neg_pos_ratio` worst for each match as
    background.
    """

    bottom_count = (4, 4)
    fixed_bottoms = (2, 3)
    is_loss = on_host = True
    family = Family.OUTPUT

    def setup(self) -> None:
        self.settings = settings = self.spec.multibox_loss_param
        self.classes, self.background = (
            positive(self, "multibox_loss_param.num_classes"),
            settings.background_label_id,
        )
        self.locations = 1 if settings.share_location else self.classes
        self.mines, self.is_softmax = (
            settings.mining_type != Settings.NONE,
            settings.conf_loss_type == Settings.SOFTMAX,
        )
        self.mode = normalization(self.spec.loss_param, LossParameter.VALID)
        loc_counts, conf_counts, *_ = *self.spec.propagate_down, True, True
        self.loc_weight, self.conf_weight = settings.loc_weight * loc_counts, float(conf_counts)
        for name, is_wrong, message in (
            (
                "do_neg_mining",
                settings.HasField("do_neg_mining") and settings.do_neg_mining != self.mines,
                "disagrees with mining_type",
            ),
            (
                "share_location",
                self.mines and not settings.share_location,
                "must be true unless mining_type is NONE",
            ),
            ("background_label_id", self.background >= self.classes, "must be below num_classes"),
            (
                "map_object_to_agnostic",
                settings.map_object_to_agnostic and (self.classes, self.background) != (2, 0),
                "needs 2 classes, of which 0 is the background",
            ),
        ):
            if is_wrong:
                raise self.error(f"multibox_loss_param.{name}", f"{name} {message}")

    def shapes(self, offsets: Shape, scores: Shape, priors: Shape, labels: Shape) -> Shape:
        prior_count(self, offsets, scores, priors, self.locations, self.classes)
        need_rows(self, 3, labels, 8, "AnnotatedData")
        return ()

    def match(self, truth: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each candidate box: its true one, if any, and its best overlap."""
        matches, overlaps = np.full(len(candidates), UNMATCHED), boxes.overlaps(truth, candidates)
        if self.settings.ignore_cross_boundary_bbox:
            matches[((candidates < 0) | (candidates > 1)).any(axis=1)] = IGNORED
            overlaps[:, matches == IGNORED] = 0
        best = overlaps.max(axis=0, initial=0)
        if self.settings.match_type == Settings.PER_PREDICTION:
            close = np.flatnonzero(
                (best >= np.float32(self.settings.overlap_threshold)) & (best > LEAST_OVERLAP)
            )
            matches[close] = overlaps[:, close].argmax(axis=0) if len(close) else 0
        for _ in truth:  # the best pair first; of equals, that with the first candidate
            firsts = overlaps.argmax(axis=1)
            values = overlaps[np.arange(len(truth)), firsts]
            box = np.lexsort((firsts, -values))[0]
            if not values[box] > LEAST_OVERLAP:
                break
            matches[firsts[box]] = box
            overlaps[box] = overlaps[:, firsts[box]] = 0
        return matches, best

    def predicted(self, offsets: np.ndarray, priors: np.ndarray) -> np.ndarray:
        deltas = offsets if self.settings.encode_variance_in_target else offsets * priors[1]
        return boxes.decoded(deltas, priors[0], self.settings.code_type)

    def matches(
        self, truth: np.ndarray, offsets: np.ndarray, priors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `match`, with a row of matches for each set of offsets."""
        corners, settings = truth[:, CORNERS], self.settings
        if settings.use_prior_for_matching or settings.share_location:
            candidates = (
                priors[0] if settings.use_prior_for_matching else self.predicted(offsets[:, 0], priors)
            )
            found, best = self.match(corners, candidates)
            if settings.share_location:
                return found[None], best
            return np.where(
                truth[found.clip(0), CLASS] == np.arange(self.classes)[:, None], found, UNMATCHED
            ), best
        table = np.full((self.classes, len(offsets)), UNMATCHED)
        for label in np.unique(truth[:, CLASS]).astype(int):
            own = np.flatnonzero(truth[:, CLASS] == label)
            found, best = self.match(corners[own], self.predicted(offsets[:, label], priors))
            table[label] = np.where(found < 0, found, own[found.clip(0)])
        return table, best

    def offset_errors(self, offsets: np.ndarray, priors: np.ndarray, corners: np.ndarray) -> np.ndarray:
        settings, deltas = self.settings, boxes.encoded(corners, priors[0], self.settings.code_type)
        errors = (
            (offsets - deltas) / priors[1]
            if settings.encode_variance_in_target
            else offsets - deltas / priors[1]
        )
        if settings.bp_inside:
            matched = priors[0] if settings.use_prior_for_matching else self.predicted(offsets, priors)
            errors *= (matched >= 0) & (matched <= 1)
        return errors

    def offset_costs(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each match's loss, and its gradient."""
        slopes = errors.clip(-1, 1) if self.settings.loc_loss_type == Settings.SMOOTH_L1 else errors
        return (slopes * (errors - slopes / 2)).sum(axis=1), slopes

    def score_costs(self, run: Run, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss, and its probabilities."""
        own = np.arange(len(scores)), labels
        if self.is_softmax:
            p = run.ops.softmax(scores, 1)
            return -np.log(np.maximum(p[own], SMALLEST_FLOAT)), p
        return np.logaddexp(0, scores).sum(axis=1) - scores[own] * (labels >= 0), (
            1 + np.tanh(scores / 2)
        ) / 2

    def hardest(
        self, costs: np.ndarray, eligible: np.ndarray, count: int, offsets: np.ndarray, priors: np.ndarray
    ) -> np.ndarray:
        nms = self.settings.nms_param
        if not (self.settings.HasField("nms_param") and nms.nms_threshold > 0):
            return boxes.ranked(costs, eligible, count)
        corners = priors[0] if self.settings.use_prior_for_nms else self.predicted(offsets, priors)
        best = boxes.ranked(costs, eligible, nms.top_k if nms.HasField("top_k") else -1)
        best = best[(boxes.areas(corners[best]) >= LEAST_AREA) & (corners[best, 2] > corners[best, 0])]
        return best[
            boxes.kernels().suppress(corners[best], np.zeros_like(best), nms.nms_threshold, 0, 1, count)
        ]

    def targets(
        self,
        run: Run,
        truth: np.ndarray,
        offsets: np.ndarray,
        scores: np.ndarray,
        priors: np.ndarray,
        as_background: np.ndarray,
    ) -> Targets:
        settings, (table, best) = self.settings, self.matches(truth, offsets, priors)
        locations, chosen = np.nonzero(table >= 0)
        matched = truth[table[locations, chosen]]
        errors = self.offset_errors(offsets[chosen, locations], priors[:, chosen], matched[:, CORNERS])
        labels = np.full(len(scores), self.background if self.mines or self.is_softmax else -1)
        labels[chosen] = 1 if settings.map_object_to_agnostic else matched[:, CLASS]
        if not self.mines:
            return Targets(chosen, locations, errors, np.arange(len(scores)), labels)
        if settings.mining_type == Settings.MAX_NEGATIVE:
            eligible = np.flatnonzero((table[0] == UNMATCHED) & (best < np.float32(settings.neg_overlap)))
            count = int(len(chosen) * np.float32(settings.neg_pos_ratio))
            scored = np.concatenate(
                [chosen, self.hardest(as_background, eligible, count, offsets[:, 0], priors)]
            )
            return Targets(chosen, locations, errors, scored, labels[scored])
        costs = as_background.copy()
        costs[chosen] = (
            self.score_costs(run, scores[chosen], labels[chosen])[0] + self.offset_costs(errors)[0]
        )
        scored = self.hardest(costs, np.arange(len(costs)), settings.sample_size, offsets[:, 0], priors)
        scored, kept = scored[table[0, scored] != IGNORED], np.isin(chosen, scored)
        return Targets(chosen[kept], locations[kept], errors[kept], scored, labels[scored])

    def forward(
        self, run: Run, offsets: np.ndarray, scores: np.ndarray, priors: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        settings, shapes, items, priors = (
            self.settings,
            (offsets.shape, scores.shape),
            len(offsets),
            priors[0].reshape(2, -1, 4),
        )
        count = priors.shape[1]
        offsets, rows = (
            offsets.reshape(items, count, self.locations, 4),
            scores.reshape(items * count, self.classes),
        )
        truth = true_boxes(
            self, labels, self.background, math.inf if settings.map_object_to_agnostic else self.classes
        )
        truth = truth if settings.use_difficult_gt else truth[truth[:, DIFFICULT] == 0]
        as_background = self.score_costs(run, rows, np.full(len(rows), self.background))[0].reshape(
            items, count
        )

        none = np.empty(0, np.intp)
        found = [Targets(none, none, np.empty((0, 4), rows.dtype), none, none)]
        for item in range(items):
            first, own = item * count, truth[truth[:, IMAGE] == item]
            if len(own) and count:
                each = self.targets(
                    run, own, offsets[item], rows[first : first + count], priors, as_background[item]
                )
                found.append(each._replace(priors=each.priors + first, scored=each.scored + first))
            elif not self.mines:
                blank = np.full(count, self.background if self.is_softmax else -1)
                found.append(found[0]._replace(scored=np.arange(first, first + count), labels=blank))
        whole = Targets(*map(np.concatenate, zip(*found)))

        loc_costs, slopes = self.offset_costs(whole.errors)
        conf_costs, p = self.score_costs(run, rows[whole.scored], whole.labels)
        divisor = normalizer(run, self.mode, items, count, len(whole.priors))
        loss = (self.loc_weight * loc_costs.sum() + self.conf_weight * conf_costs.sum()) / divisor
        misses = p - (whole.labels[:, None] == np.arange(self.classes))
        saved = whole, slopes * (self.loc_weight / divisor), misses * (self.conf_weight / divisor), shapes
        return np.array(loss, rows.dtype), saved

    def backward(self, run: Run, saved: Any, dloss: np.ndarray) -> list[np.ndarray]:
        whole, slopes, misses, shapes = saved
        doffsets, dscores = (np.zeros(shape, dloss.dtype) for shape in shapes)
        doffsets.reshape(-1, self.locations, 4)[whole.priors, whole.locations] = slopes * dloss
        dscores.reshape(-1, self.classes)[whole.scored] = misses * dloss
        return [doffsets, dscores]
