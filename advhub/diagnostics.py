"""The input and the output of a diagnostic."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from advhub.attacks import AttackProblem, attack
from advhub.data import TempFileImageStore
from advhub.errors import InputError
from advhub.models import Model
from advhub.runtime import get_current_context, get_max_batch_size
from advhub.threats import ThreatModel


@dataclass(frozen=True)
class LabeledImages:
    """Labeled images that are read one batch at a time.

    Attributes:
        read: A function from image indices to NCHW floats in [0, 1], on the CPU.
        y: The class index of each image.
        names: The name of each image.
    """

    read: Callable[[Sequence[int]], Tensor]
    y: Tensor
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.y)

    def read_sample(self, index: int) -> tuple[Tensor, Tensor]:
        """Read one image and its label.

        Args:
            index: The image's index, from 0.

        Returns:
            The image and the label, each as a batch of one.

        Raises:
            InputError: `index` is out of range.
        """
        if not 0 <= index < len(self):
            raise InputError(f"There is no image {index}; the indices run from 0 to {len(self) - 1}.")
        return self.read([index]), self.y[index : index + 1]

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all images and their labels, in batches that fit one forward pass."""
        for indices in torch.arange(len(self)).split(get_max_batch_size(self.read([0]))):
            yield self.read(indices.tolist()), self.y[indices]


@dataclass(frozen=True)
class Subject:
    """What a diagnostic examines.

    Attributes:
        models: The models by name, behind their defenses if there are any.
        images: The clean images.
        threat_model: The threat model of `attack`.
        attack: The default attack: a name or a callable.
        seed: Seed of the attack.
        open_images: Reads other data, such as a training set, at the same size.
    """

    models: dict[str, Model]
    images: LabeledImages
    threat_model: ThreatModel
    attack: Any
    seed: int
    open_images: Callable[[Any], LabeledImages]
    _adversarial_images: dict[Any, LabeledImages] = field(default_factory=dict)

    def get_class_name(self, index: int) -> str:
        """Return the first name of class `index`, or `class N` if no model names its classes."""
        names = next((model.classes for model in self.models.values() if model.classes), None)
        return names[index].partition(",")[0] if names else f"class {index}"

    def attack_batch(self, model: Model, x: Tensor, y: Tensor, method: Any = None) -> Tensor:
        """Run an untargeted attack.

        Args:
            model: The attacked model.
            x: NCHW images in [0, 1].
            y: Their labels.
            method: An attack's name or a callable. Default: `attack`.

        Returns:
            The adversarial images, on the device of `x`.
        """
        problem = AttackProblem.from_inputs(model, x, y, self.threat_model)
        result = attack(method or self.attack).generate(
            problem, replace(get_current_context(), seed=self.seed)
        )
        result.warn_about_failures()
        return result.x_adv.to(x.device)

    def get_adversarial_images(self, model: Model, method: Any = None) -> LabeledImages:
        """Attack all images once, and keep the result in a temporary file.

        Args:
            model: The attacked model.
            method: An attack's name or a callable. Default: `attack`.

        Returns:
            The adversarial images, with the labels and names of the clean ones.
        """
        if (model, method) not in self._adversarial_images:
            store = TempFileImageStore()
            for x, y in self.images.batches():
                store.extend(self.attack_batch(model, x, y, method))
            self._adversarial_images[model, method] = replace(self.images, read=store.read_batch)
        return self._adversarial_images[model, method]


@dataclass(frozen=True)
class Diagnosis:
    """What a diagnostic returns.

    Attributes:
        summary: One or more sentences for the terminal and the report.
        numbers: JSON-like values and NumPy arrays, often by model name.
        figure: The plot.
        shows_images: Whether the plot contains dataset images, so a report without images omits it.
    """

    summary: str
    numbers: dict[str, Any]
    figure: Figure
    shows_images: bool = False

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format="png", dpi=110)
        return file.getvalue()


Diagnostic = Callable[[Subject], Diagnosis]
