"""An ART classifier as a `Network` whose answers are those of its `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advhub import keys, load_model
from advhub.errors import NoGradientError
from advhub.models import (
    Model,
    ModelConfig,
    ModelOutput,
    ModelWrapper,
    Network,
    Size,
    VjpCallback,
    call_foreign,
)
from advhub.runtime import exclude_from_counts, get_current_context
from advhub.seeding import fork_seeded_rng
from advhub_plugins.art._import import art

_CLASSIFIERS = art.estimators.classification
_SMOOTHING = art.estimators.certification.randomized_smoothing.RandomizedSmoothingMixin
_MAX_GRADIENT_DRAWS = 16  # each draw keeps its activations until the backward pass
_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class _NumpyVjp:
    """A function of arrays with its vector-Jacobian product, for the autograd bridge."""

    function: Callable[[Any], Any]
    pullback: Callable[[Any, Any], Any]

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [torch.tensor(np.array(self.function(inputs[0].numpy().copy()), np.float32))]

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        @torch.enable_grad()
        def pull_back(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            gradient = self.pullback(inputs[0].numpy().copy(), gradients[0].numpy())
            return [torch.tensor(np.array(gradient, np.float32))]

        return self.forward(inputs), pull_back


def _apply_class_gradients(estimator: Any, x: Any, gradient: Any) -> Any:
    try:
        jacobian = estimator.class_gradient(x)
    except (AttributeError, NotImplementedError) as error:
        raise NoGradientError from error
    if isinstance(estimator, _CLASSIFIERS.scikitlearn.ScikitlearnLogisticRegression):
        # ART differentiates the probabilities of two classes, and the log-probabilities of more.
        probabilities = np.exp(estimator.predict(x)) if estimator.use_logits else estimator.predict(x)
        if estimator.nb_classes > 2 and not estimator.use_logits:
            gradient = gradient * probabilities
        elif estimator.nb_classes == 2 and estimator.use_logits:
            gradient = gradient / probabilities.clip(_MIN_PROBABILITY)
    return np.einsum("nc,nc...->n...", gradient, jacobian)


def _apply_preprocessing(estimator: Any, x: Tensor) -> Tensor:
    """Run the estimator's preprocessing, with the gradients that ART estimates for it."""
    for operation in estimator.preprocessing_operations:
        if operation.apply_predict:
            step = _NumpyVjp(partial(_call_preprocessor, operation), operation.estimate_gradient)
            (x,) = call_foreign(step, x)
    return x


def _call_preprocessor(operation: Any, x: Any) -> Any:
    return operation(x)[0]


def _can_bypass_predict(estimator: Any) -> bool:
    """Return whether `predict` is only the preprocessing, and then a call of a network on images."""
    network = estimator.model
    # ART calls the children of a Sequential itself, and so skips a subclass's `forward`.
    skips_forward = isinstance(network, nn.Sequential) and type(network).forward is not nn.Sequential.forward
    if (
        type(estimator) not in (_CLASSIFIERS.PyTorchClassifier, _CLASSIFIERS.TensorFlowV2Classifier)
        or "predict" in vars(estimator)
        or estimator.postprocessing_defences
        or len(estimator.input_shape) != 3
        or skips_forward
    ):
        return False
    x = torch.zeros(1, *estimator.input_shape)
    with fork_seeded_rng("art shapes"):
        keeps_shape = _apply_preprocessing(estimator, x).shape == x.shape
        return keeps_shape and (estimator.nb_classes > 2 or estimator.predict(x.numpy()).shape[1] == 2)


class _AbstainingModel(ModelWrapper):
    """Rejects an image for which the estimator gives every class the same score, as ART does to abstain."""

    key = keys.compute_source_digest(__name__)

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.has_detector = True

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        logits = self.model(x, original_size)
        abstains = logits.amax(1) == logits.amin(1)
        return ModelOutput(logits, torch.where(abstains, 1.0, -1.0))


class ArtAdapter(Network):
    """Takes its outputs from `predict`, and its gradients from the network inside or from ART.

    The network of a stock PyTorch or TensorFlow estimator runs as any other model does, which is faster.

    Args:
        estimator: The ART classifier.
        config: Its input format.
        offset: An array to add to each input, or `None`.
        device: Where that network runs.
    """

    framework = "art"

    def __init__(self, estimator: Any, config: ModelConfig, offset: Any, device: torch.device) -> None:
        super().__init__()
        self.estimator = estimator
        self.config = config
        self.offset = None if offset is None else torch.tensor(offset, dtype=torch.float32)
        self.inner_model = None
        if isinstance(estimator, _SMOOTHING):
            self.config = config.model_copy(update={"output": "logits"})
            self.record_decision("output", "logits", "they are the logarithm of the smoothed vote")
        elif _can_bypass_predict(estimator):
            self.inner_model = load_model(
                estimator.model,
                framework="pytorch"
                if isinstance(estimator, _CLASSIFIERS.PyTorchClassifier)
                else "tensorflow",
                device=device if device.type == "cpu" else "auto",
                input_range=(0, 1),
                layout=config.layout,
            )

    def wrap_model(self, model: Model) -> Model:
        """Add an alarm to `model` if the estimator can abstain."""
        has_cutoff = any(
            hasattr(defense, "cutoff") for defense in self.estimator.postprocessing_defences or ()
        )
        return _AbstainingModel(model) if has_cutoff or isinstance(self.estimator, _SMOOTHING) else model

    def forward(self, x: Tensor) -> Tensor:
        """Return the output of `predict` for `x`, which is in the estimator's input format."""
        if self.offset is not None:
            x = x + self.offset
        if self.inner_model is not None:
            x = _apply_preprocessing(self.estimator, x)
            with exclude_from_counts():  # the outer model counts this pass
                logits: Tensor = self.inner_model(
                    x.permute(0, 3, 1, 2) if self.config.layout == "nhwc" else x
                )
            return logits
        if isinstance(self.estimator, _SMOOTHING):
            return self._compute_smoothed_logits(x)
        prediction = _NumpyVjp(self.estimator.predict, partial(_apply_class_gradients, self.estimator))
        if not (_needs_gradient(x) and isinstance(self.estimator, _CLASSIFIERS.PyTorchClassifier)):
            return call_foreign(prediction, x)[0]
        # One backward pass instead of one for each class, and the weights receive no gradient.
        (output,) = call_foreign(prediction, x.detach())
        scores = _call_base_classifier(self.estimator, x)
        return output + (scores - scores.detach())

    def _compute_smoothed_logits(self, x: Tensor) -> Tensor:
        """Return the logarithm of the vote. The vote has no gradient, so the mean softmax guides attacks."""
        if get_current_context().is_proposal:
            return self._compute_soft_vote(x)
        vote = torch.tensor(self.estimator.predict(x.detach().numpy()), dtype=torch.float32)
        logits = vote.clamp_min(_MIN_PROBABILITY).log()
        if not _needs_gradient(x):
            return logits
        soft_vote = self._compute_soft_vote(x)
        return logits + (soft_vote - soft_vote.detach())

    def _compute_soft_vote(self, x: Tensor) -> Tensor:
        draw_count = self.estimator.sample_size
        if _needs_gradient(x):
            draw_count = min(draw_count, _MAX_GRADIENT_DRAWS)
        draws = [
            _call_base_classifier(self.estimator, x + self.estimator.scale * torch.randn_like(x)).log_softmax(
                1
            )
            for _ in range(draw_count)
        ]
        return torch.stack(draws).logsumexp(0) - float(np.log(draw_count))


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _call_base_classifier(estimator: Any, x: Tensor) -> Tensor:
    """Return the differentiable scores of the classifier inside, without smoothing or postprocessing."""
    if isinstance(estimator, _CLASSIFIERS.PyTorchClassifier):
        module = estimator._model.eval()  # as `predict` leaves it; the wrapper applies any processor
        scores: Tensor = module(_apply_preprocessing(estimator, x).to(estimator.device))[-1]
        return scores.float().cpu().reshape(len(x), -1)
    predict = partial(estimator._predict_classifier, batch_size=len(x), training_mode=False)
    if isinstance(estimator, _CLASSIFIERS.TensorFlowV2Classifier):
        pullback = partial(_apply_tensorflow_gradients, estimator)
    else:
        pullback = partial(_apply_class_gradients, estimator.classifier)
    return call_foreign(_NumpyVjp(predict, pullback), x)[0]


def _apply_tensorflow_gradients(estimator: Any, x: Any, gradient: Any) -> Any:
    """Use the base class's `class_gradient`, since smoothing disables its own."""
    jacobian = _CLASSIFIERS.TensorFlowV2Classifier.class_gradient(estimator, x)
    return np.einsum("nc,nc...->n...", gradient, jacobian)
