"""What the user asked of a run, besides its file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

PREPROCESSING = ("order", "size", "crop", "mean", "std", "scale")
# What --augment takes, each with its usual amount.
AUGMENTATIONS = {"flip": 1, "crop": 0.7, "rotate": 15, "color": 0.3, "erase": 0.25}
BACKBONE = "backbone"  # for --freeze: all but the classifier


@dataclass
class Options:
    """None and an empty list mean "not said". A run records these, so that resuming need not repeat them."""

    data: str | None = None
    test_data: str | None = None
    holdout: float | None = None
    batch_size: int | None = None
    iterations: int | None = None
    lr: float | None = None
    seed: int | None = None
    settings: list[str] = field(default_factory=list)  # solver fields, as prototxt
    weights: list[str] = field(default_factory=list)
    snapshot: str | None = None
    level: int | None = None
    stages: list[str] = field(default_factory=list)
    tensorboard: bool | None = None
    order: str | None = None
    size: list[int] | None = None
    crop: int | None = None
    mean: list[float] | str | None = None
    std: list[float] | None = None
    scale: float | None = None
    pretrained: bool | None = None
    epochs: float | None = None
    patience: int | None = None
    freeze: str | None = None
    augment: list[str] = field(default_factory=list)
    balance: str | None = None
    label_smoothing: float | None = None

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessing flags that were given."""
        return {name: getattr(self, name) for name in PREPROCESSING if getattr(self, name) is not None}

    def over(self, earlier: Options) -> Options:
        """These options, with `earlier`'s wherever these say nothing."""
        said = {name: value for name, value in vars(self).items() if value not in (None, [])}
        # An old --lr becomes a setting, so that a new --set 'base_lr: ...' can win over it.
        said["settings"] = [*earlier.as_settings(), *self.settings]
        if any("max_iter" in setting for setting in self.as_settings()):
            said["epochs"] = self.epochs
        return Options(
            **{name: value for name, value in vars(earlier).items() if name not in _SHORTHANDS} | said
        )

    def as_settings(self) -> list[str]:
        """`settings`, then the options that stand for one solver field. The last word on a field wins."""
        values = {solver_field: getattr(self, name) for name, solver_field in _SHORTHANDS.items()}
        return [*self.settings, *(f"{name}: {value}" for name, value in values.items() if value is not None)]


_SHORTHANDS = {"iterations": "max_iter", "lr": "base_lr", "seed": "random_seed", "patience": "patience"}
