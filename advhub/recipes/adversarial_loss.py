"""A recipe's loss on one batch, for a training loop that the user writes."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from advhub.attacks import AttackProblem
from advhub.errors import InputError
from advhub.models import Model, ModelConfig, load_model
from advhub.recipes.recipe import Recipe, create_recipe
from advhub.recipes.trainable_classifier import TrainableClassifier
from advhub.runtime import ExecutionContext
from advhub.threats import create_threat_model


def _load_without_copy(model: Any, options: dict[str, Any]) -> Model:
    if isinstance(model, Model | str):
        raise InputError(
            f"model must be the PyTorch module or Keras model that the loop updates, not a "
            f"{type(model).__name__}. Pass input_range=, mean= and std= beside it."
        )
    if not isinstance(model, nn.Module) or hasattr(model, "get_weights"):
        return load_model(model, **options)
    # The attack's passes must not synchronize with the other processes.
    module = model.module if isinstance(model, DistributedDataParallel) else model
    device = next((parameter.device for parameter in module.parameters()), "cpu")
    return load_model(module.__call__, framework="pytorch", device=device, **options)


class AdversarialLoss:
    """Computes a recipe's loss on a batch, with the model's current weights. The model is not copied.

    The attack runs in evaluation mode, and changes no batch statistic and no weight gradient. The loss comes
    from one forward pass: for PyTorch in the modes that the module was in, for Keras with `training=True`.

    Args:
        model: A PyTorch module on its final device, also within `DistributedDataParallel`, or a Keras model.
        method: A name from `advhub list recipes` with optional parameters, or a `Recipe`. Default: `pgd-at`.
        eps: The budget for pixels in [0, 1], such as `8 / 255`.
        norm: The name of the threat model. Default: `linf`.
        **options: The model's input format, as for `load_model`, such as `input_range`, `mean` and `std`.
            Any others are parameters of `method`.

    Raises:
        InputError: An argument is invalid, or the model's framework has no trainer.
    """

    def __init__(
        self,
        model: Any,
        method: str | Recipe = "pgd-at",
        *,
        eps: float | str | None = None,
        norm: str = "linf",
        **options: Any,
    ) -> None:
        model_options = {name: options.pop(name) for name in options.keys() & ModelConfig.model_fields}
        self._threat_model = create_threat_model(norm, eps)
        self._recipe = create_recipe(method, options, self._threat_model)
        self._classifier = TrainableClassifier.from_model(_load_without_copy(model, model_options), model)

    def __call__(self, x: Any, y: Any, progress: float = 1.0) -> Any:
        """Attack one batch, and compute its loss. The seed is drawn from torch's global generator.

        Args:
            x: Float images in [0, 1], with the model's order of axes: NHWC for most Keras models.
            y: One class index for each image.
            progress: The finished fraction of the training, for recipes with a schedule. Default: 1.

        Returns:
            A scalar of the model's framework: call `backward()` on it, or use it under a `tf.GradientTape`.

        Raises:
            InputError: `x` or `y` has the wrong shape, type or range, or `progress` is outside [0, 1].
        """
        if not 0 <= progress <= 1:
            raise InputError(f"progress must be a fraction from 0 to 1, not {progress}.")
        trainer = self._classifier.trainer
        images = trainer.import_array(x)
        if self._classifier.config.layout == "nhwc" and images.ndim == 4 and images.shape[3] in (1, 3):
            images = images.permute(0, 3, 1, 2)
        with trainer.use_evaluation_mode():
            problem = AttackProblem.from_inputs(
                self._classifier, images, trainer.import_array(y), self._threat_model
            )
        context = ExecutionContext(seed=int(torch.randint(2**31, (), device="cpu")))
        return trainer.compute_loss(*self._classifier.prepare_batch(self._recipe, problem, context, progress))
