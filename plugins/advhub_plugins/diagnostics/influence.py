"""Influence functions: the approximate rise in the test loss if a training image had been left out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from pydantic import Field, NonNegativeInt, PositiveFloat
from scipy.sparse.linalg import LinearOperator, minres
from torch import Tensor

from advhub import InputError
from advhub.diagnostics import Diagnosis, LabeledImages, Subject
from advhub.figures import create_subplots, escape_label
from advhub.models import INPUT_OF, Model
from advhub.runtime import use_original_model

_MAX_CONVERGED_RESIDUAL = 0.05
# In inches. A cell holds a title of two lines above its image.
_CELL_WIDTH = 1.75
_CELL_HEIGHT = 2.05
_IMAGE_SIDE = 1.6


def _solve_damped_system(
    multiply_by_hessian: Callable[[Tensor], Tensor], gradient: Tensor, damping: float, max_steps: int
) -> tuple[Tensor, float]:
    """Return (H + damping)⁻¹ gradient and its relative residual. MINRES allows an indefinite H."""

    def convert_to_numpy(tensor: Tensor) -> Any:
        return tensor.flatten().cpu().double().numpy()

    def convert_to_tensor(vector: Any) -> Tensor:
        return torch.tensor(vector).to(gradient).view_as(gradient)

    def multiply_vector(vector: Any) -> Any:
        return convert_to_numpy(multiply_by_hessian(convert_to_tensor(vector))) + damping * vector

    right_hand_side = convert_to_numpy(gradient)
    operator = LinearOperator((len(right_hand_side), len(right_hand_side)), multiply_vector, dtype=float)
    solution, _ = minres(operator, right_hand_side, rtol=1e-7, maxiter=max_steps)
    residual_norm = np.linalg.norm(multiply_vector(solution) - right_hand_side)
    return convert_to_tensor(solution), float(residual_norm / (np.linalg.norm(right_hand_side) + 1e-300))


def _plot_image_grid(rows: list[list[tuple[Tensor, str]]]) -> Figure:
    """Draw titled images into a single axes, as creating one axes for each takes longer than the solver."""
    column_count = len(rows[0])
    figure, (axes,) = create_subplots(size=(_CELL_WIDTH * column_count, _CELL_HEIGHT * len(rows)))
    for row_index, row in enumerate(rows):
        for column_index, (image, title) in enumerate(row):
            height, width = (_IMAGE_SIDE * side / max(image.shape[2:]) for side in image.shape[2:])
            center = (column_index + 0.5) * _CELL_WIDTH
            top = (row_index + 1) * _CELL_HEIGHT - _IMAGE_SIDE
            pixels = image[0].expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()
            axes.imshow(pixels, extent=(center - width / 2, center + width / 2, top + height, top))
            weight = "normal" if column_index else "bold"
            axes.text(center, top - 0.03, title, size=8, weight=weight, ha="center", va="bottom")
    axes.set(xlim=(0, _CELL_WIDTH * column_count), ylim=(_CELL_HEIGHT * len(rows), 0))
    axes.set_axis_off()
    return figure


@dataclass(frozen=True)
class InfluenceFunctions:
    """Show the training images that help and harm one prediction most.

    Args:
        train: The training data, in any form that `data` accepts. Default: the other images.
        image: The test image's index. Default: 0.
        adversarial: Whether to explain the prediction on the attacked image. Default: false.
        scope: `last-layer` (default), or `all` parameters of a PyTorch model, which passes over `train` once
            in each step.
        damping: Added to the Hessian's diagonal, like a weight decay. Default: 0.01.
        steps: The maximum number of solver iterations. Default: 100.
        top: The number of helpful and of harmful images to show. Default: 4.
    """

    train: Any = None
    image: NonNegativeInt = 0
    adversarial: bool = False
    scope: Literal["last-layer", "all"] = "last-layer"
    damping: PositiveFloat = 0.01
    steps: Annotated[int, Field(ge=1)] = 100
    top: Annotated[int, Field(ge=1, le=10)] = 4

    def _compute_last_layer_influence(
        self, model: Model, training_images: LabeledImages, x: Tensor, y: Tensor
    ) -> tuple[Tensor, float]:
        layer_names = [layer.name for layer in model.layers(x) if layer.weighted]
        if not layer_names:
            raise InputError("scope='last-layer' needs a model with a dense layer or a convolution.")

        def compute_outputs(images: Tensor) -> tuple[Tensor, Tensor]:
            """Return the probabilities, and the last layer's input with a 1 for its bias."""
            logits, (inputs,) = model.tap(images, [INPUT_OF + layer_names[-1]])
            return logits.double().softmax(1), F.pad(inputs.flatten(1).double(), (0, 1), value=1)

        batch_outputs = [compute_outputs(images) for images, _ in training_images.batches()]
        probabilities, features = map(torch.cat, zip(*batch_outputs, strict=True))
        image_count, class_count = probabilities.shape

        def multiply_by_hessian(vector: Tensor) -> Tensor:
            weighted_changes = probabilities * (features @ vector.T)
            probability_changes = weighted_changes - probabilities * weighted_changes.sum(1, keepdim=True)
            return probability_changes.T @ features / image_count

        test_probabilities, test_features = compute_outputs(x)
        test_gradient = (test_probabilities - F.one_hot(y, class_count)).T @ test_features
        solution, residual = _solve_damped_system(
            multiply_by_hessian, test_gradient, self.damping, self.steps
        )
        logit_gradients = probabilities - F.one_hot(training_images.y, class_count)
        return (logit_gradients * (features @ solution.T)).sum(1) / image_count, residual

    @torch.enable_grad()
    def _compute_full_influence(
        self, model: Model, training_images: LabeledImages, x: Tensor, y: Tensor
    ) -> tuple[Tensor, float]:
        model = model.make_trainable_copy(x)
        parameters = list(model.parameters())

        def compute_gradient(value: Tensor, create_graph: bool = False) -> Tensor:
            gradients = torch.autograd.grad(
                value, parameters, create_graph=create_graph, materialize_grads=True
            )
            return torch.cat([gradient.flatten() for gradient in gradients])

        def multiply_by_hessian(vector: Tensor) -> Tensor:
            product = torch.zeros_like(vector)
            for images, labels in training_images.batches():
                loss = F.cross_entropy(model(images), labels, reduction="sum")
                product += compute_gradient(compute_gradient(loss, create_graph=True) @ vector)
            return product / len(training_images)

        test_gradient = compute_gradient(F.cross_entropy(model(x), y))
        solution, residual = _solve_damped_system(
            multiply_by_hessian, test_gradient, self.damping, self.steps
        )
        scores: list[Tensor] = []
        for images, labels in training_images.batches():
            # Differentiating by the sample weights gives each image's gradient times `solution`.
            sample_weights = images.new_ones(len(images), requires_grad=True)
            loss = F.cross_entropy(model(images), labels, reduction="none") @ sample_weights
            scores += torch.autograd.grad(
                compute_gradient(loss, create_graph=True) @ solution, sample_weights
            )
        return torch.cat(scores) / len(training_images), residual

    def _load_training_images(self, subject: Subject) -> LabeledImages:
        if self.train is not None:
            return subject.open_images(self.train)
        images = subject.images
        other_indices = [index for index in range(len(images)) if index != self.image]
        if not other_indices:
            raise InputError("There is only one image. Give the training images with train=.")
        return LabeledImages(
            lambda indices: images.read([other_indices[index] for index in indices]),
            images.y[other_indices],
            [images.names[index] for index in other_indices],
        )

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        x_clean, y = subject.images.read_sample(self.image)
        training_images = self._load_training_images(subject)
        top_count = min(self.top, len(training_images))
        compute_influence = (
            self._compute_full_influence if self.scope == "all" else self._compute_last_layer_influence
        )
        image_rows = []
        numbers = {}
        sentences = []
        for name, model in subject.models.items():
            x = subject.attack_batch(model, x_clean, y) if self.adversarial else x_clean
            scores, residual = compute_influence(model, training_images, x, y)
            order = scores.argsort(descending=True, stable=True).tolist()
            extremes = {"helpful": order[:top_count], "harmful": order[::-1][:top_count]}
            numbers[name] = {"influence": scores.cpu().numpy(), "residual": residual, **extremes}
            for effect, indices in extremes.items():
                row = [(x, f"{escape_label(name, 18)}\nmost {effect} for:")]
                for index in indices:
                    class_name = escape_label(subject.get_class_name(int(training_images.y[index])), 20)
                    row.append((training_images.read([index]), f"{class_name}\n{scores[index]:+.2g}"))
                image_rows.append(row)
            image_names = training_images.names
            sentences.append(
                f"For {name}, {image_names[order[0]]} helps most and {image_names[order[-1]]} harms most."
            )
            if residual > _MAX_CONVERGED_RESIDUAL:
                sentences.append(
                    f"The solver stopped at a residual of {residual:.0%}; raise steps or damping."
                )
        if self.train is None:
            sentences.append("train was not set, so the other images serve as training data.")
        return Diagnosis(" ".join(sentences), numbers, _plot_image_grid(image_rows), shows_images=True)
