"""The update rules: plain arithmetic, which Numba compiles and JAX traces."""

from __future__ import annotations

from typing import Any, NamedTuple

SGD, NESTEROV, ADAGRAD, RMSPROP, ADADELTA, ADAM, ADAMW = range(7)
HISTORY_LENGTH = {SGD: 1, NESTEROV: 1, ADAGRAD: 1, RMSPROP: 1, ADADELTA: 2, ADAM: 2, ADAMW: 2}


class Update(NamedTuple):
    """How to update one parameter. Until they are `scheduled`, its decay and rate are only multipliers."""

    rule: int
    l1: bool  # decay by the weight's sign, not its value
    gradient_scale: Any  # clipping and 1 / iter_size
    decay: Any  # in AdamW, times the rate without its bias correction
    rate: Any  # with Adam's bias correction
    momentum: Any
    momentum2: Any  # how slowly the mean square forgets, in RMSProp and Adam
    delta: Any


def scheduled(rule: int, decay: Any, rate: Any, rates: Any) -> tuple[Any, Any]:
    """A parameter's decay and rate in one iteration, whose `rates` are with and without Adam's correction."""
    return decay * rates[1] if rule == ADAMW else decay, rate * rates[0]


def sqrt(x: Any) -> Any:
    return x**0.5


def sign(x: Any) -> Any:
    return (x > 0) * 1.0 - (x < 0) * 1.0


def step(update: Update, w: Any, g: Any, h: Any, v: Any) -> tuple[Any, Any, Any]:
    """What to subtract from weight `w`, given its gradient and histories; and the new histories."""
    rate, m, m2, delta = update.rate, update.momentum, update.momentum2, update.delta
    g, decay = update.gradient_scale * g, update.decay * (sign(w) if update.l1 else w)
    if update.rule != ADAMW:
        g = g + decay
    if update.rule == SGD:
        h = m * h + rate * g
        return h, h, v
    if update.rule == NESTEROV:
        ahead = m * h + rate * g
        return (1 + m) * ahead - m * h, ahead, v
    if update.rule == ADAGRAD:
        h = h + g * g
        return rate * g / (sqrt(h) + delta), h, v
    if update.rule == RMSPROP:
        h = m2 * h + (1 - m2) * g * g
        return rate * g / (sqrt(h) + delta), h, v
    if update.rule == ADADELTA:
        h = m * h + (1 - m) * g * g
        change = g * sqrt((v + delta) / (h + delta))
        return rate * change, h, m * v + (1 - m) * change * change
    h = m * h + (1 - m) * g
    v = m2 * v + (1 - m2) * g * g
    change = rate * h / (sqrt(v) + delta)
    return (change + decay if update.rule == ADAMW else change), h, v
