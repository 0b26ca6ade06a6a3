"""Defenses that may reject an image."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from advhub.defenses.defended_model import NESTED_STATE_PREFIXES, Calibration, DefendedModel
from advhub.errors import InputError
from advhub.metrics import Array
from advhub.models import Model, ModelOutput, Size, isolate_inspection, resize_images
from advhub.runtime import predict_in_batches
from advhub.threats import ThreatModel

_ROUNDING_TOLERANCE = 1e-9
# Relative. It keeps benign images accepted whose score equals the threshold, as whole votes often do.
_THRESHOLD_MARGIN = 2e-4


class Detector(DefendedModel):
    """Base class of detectors. Subclasses implement `compute_detection_score`, and may train parameters.

    Args:
        model: The defended model.
        false_alarms: The maximum expected fraction of new benign images above the fitted threshold.
        threshold: A fixed threshold, which `fit` leaves unchanged. Default: calibrated by `fit`.

    Attributes:
        requires_training: Whether half of the images go to `train_parameters`, and the rest to the threshold.
        fitted_on: The attack from which it learns, if any.
        state: The fitted arrays.
    """

    requires_training = False
    fitted_on = ""

    def __init__(self, model: Model, false_alarms: float, threshold: float | None = None) -> None:
        super().__init__(model)
        self.has_detector = True
        self.false_alarms = false_alarms
        self._fixed_threshold = threshold
        # Surrogates share this dictionary, so it is only ever modified in place.
        self.state: dict[str, Array] = {} if threshold is None else {"threshold": np.array(threshold)}

    def compute_detection_score(self, x: Tensor, original_size: Size | None) -> tuple[Tensor, Tensor]:
        """Classify and score images.

        Args:
            x: NCHW images in [0, 1].
            original_size: See `Model.forward`.

        Returns:
            The logits, and a differentiable score for each image that is higher if it is adversarial.
        """
        raise NotImplementedError

    def train_parameters(self, x: Tensor, threat_model: ThreatModel, seed: int) -> dict[str, Array]:
        """Train the score.

        Args:
            x: Benign images, on the model's device.
            threat_model: The threat model for any adversarial training images.
            seed: Seed of all random choices.

        Returns:
            Arrays that `compute_detection_score` will find in `state`.
        """
        return {}

    @property
    def fitted(self) -> bool:
        """Whether it has a threshold."""
        return "threshold" in self.state

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Compute logits, and the highest alarm of this detector and those inside; see `Model.screen`."""
        if not self.fitted:
            raise InputError(
                "The detector is not fitted. Call .fit(benign_images), or load one with fitted=."
            )
        logits, score = self.compute_detection_score(x, original_size)
        alarm = score - float(self.state["threshold"])
        inner_alarm = self.compute_inner_alarm(x, original_size)
        return ModelOutput(logits, alarm if inner_alarm is None else alarm.maximum(inner_alarm))

    def _validate_image_count(self, image_count: int) -> None:
        min_count = math.ceil(1 / self.false_alarms - _ROUNDING_TOLERANCE) - 1
        if self.requires_training:
            min_count *= 2
        if image_count < min_count:
            raise InputError(
                f"Calibrating to false_alarms={self.false_alarms:g} needs at least {min_count} benign "
                f"images, and there are {image_count}. Give more with calibration=, or raise false_alarms."
            )

    def _fit(self, calibration: Calibration) -> None:
        super()._fit(calibration)
        if self._fixed_threshold is not None:
            return
        x = calibration.images
        self._validate_image_count(len(x))
        self.state.clear()
        self.state |= self.train_parameters(x[::2], calibration.threat_model, calibration.seed)
        scores = predict_in_batches(
            lambda batch: self.compute_detection_score(batch, calibration.original_size)[1],
            x[1::2] if self.requires_training else x,
        )
        conformal_rank = math.ceil((len(scores) + 1) * (1 - self.false_alarms) - _ROUNDING_TOLERANCE)
        quantile = float(scores.sort().values[conformal_rank - 1])
        self.state["threshold"] = np.array(quantile + _THRESHOLD_MARGIN * max(1, abs(quantile)))
        self.state["images"] = np.array(calibration.image_digests)
        self.state["shape"] = np.array(x.shape[1:])
        self.state |= self._compute_signatures()

    def _compute_signatures(self) -> dict[str, Array]:
        """Compute probabilities and scores of synthetic images, so that a saved file holds no real ones."""
        channel_count, height, width = self.state["shape"].tolist()
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(2, channel_count, height, width, generator=generator)
        smooth = resize_images(torch.rand(6, channel_count, 3, 3, generator=generator), (height, width))
        signatures = {}
        for name, images in (("probe", noise), ("smooth_probe", smooth)):
            with isolate_inspection("probe"), torch.no_grad():
                logits, score = self.compute_detection_score(images.to(self.device), None)
            signatures[name] = torch.cat([logits.softmax(1).flatten(), score]).cpu().numpy()
        return signatures

    def _matches_state(self) -> bool:
        if self._fixed_threshold is not None:
            return bool(self.state.get("threshold") == self._fixed_threshold)
        try:
            return self.fitted and all(
                np.allclose(signature, self.state[name], 1e-2, 1e-3)
                for name, signature in self._compute_signatures().items()
                if name in self.state
            )
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, RuntimeError):  # arrays are missing, or have other shapes
            return False

    def get_fitted_state(self) -> dict[str, Array]:
        """Return the fitted arrays of this detector and those inside."""
        return super().get_fitted_state() | self.state

    def load_fitted_state(self, state: Mapping[str, Array]) -> None:
        """Restore the result of `fit`, if it belongs to this model; see `DefendedModel.load_fitted_state`."""
        super().load_fitted_state(state)
        previous_state = dict(self.state)
        self.state.clear()
        self.state |= {name: state[name] for name in state if not name.startswith(NESTED_STATE_PREFIXES)}
        if not self._matches_state():
            self.state.clear()
            self.state |= previous_state
            raise InputError("This detector was fitted with another model or other settings. Fit it again.")


def find_detectors(model: Model) -> list[Detector]:
    """Return all detectors in `model`, including those of its members."""
    return [module for module in model.modules() if isinstance(module, Detector)]
