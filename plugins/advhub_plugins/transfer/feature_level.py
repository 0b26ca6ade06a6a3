"""Attacks on a model's intermediate layers. In an ensemble, each network has its own loss."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from advhub import InputError
from advhub.attacks import AttackState, BatchContext, Iterative, ModelLoss, losses
from advhub.errors import make_unknown_name_error
from advhub.models import LayerInfo, Model
from advhub.threats import L2ThreatModel
from advhub_plugins.transfer.momentum_family import create_momentum_attack
from advhub_plugins.transfer.parameter_types import NonNegativeFloat, PositiveCount, StepSize


class PerMemberLoss(ModelLoss):
    """A loss on layers, of which each network of an ensemble has its own."""

    def get_loss_terms(self, model: Model) -> list[tuple[float, Model]]:
        """Return the single networks in `model`, with their weights."""
        if model.members[0][1] is model:
            return [(1.0, model)]
        return [
            (member_weight * term_weight, term)
            for member_weight, member in model.members
            for term_weight, term in self.get_loss_terms(member)
        ]


def find_middle_layer(layers: list[LayerInfo], input_side: int) -> str:
    """Choose the last of the widest feature maps at about an eighth of the input's side.

    Args:
        layers: The model's layers, in execution order.
        input_side: The height of the model's input, in pixels.

    Returns:
        The layer's name. In a ResNet, it is the output of the second stage.

    Raises:
        InputError: No layer has a spatial output.
    """
    feature_maps = [layer for layer in layers if len(layer.shape) == 3 and layer.shape[1] > 1]
    if not feature_maps:
        raise InputError("This model has no feature maps to choose from. Name a layer with layer=...")
    side = min(
        {layer.shape[1] for layer in feature_maps},
        key=lambda side: max(8 * side / input_side, input_side / (8 * side)),
    )
    candidates = [layer for layer in feature_maps if layer.shape[1] == side]
    # A block's output follows its inner layers, and the next block starts with a convolution.
    block_outputs = [
        layer for layer, successor in pairwise(layers) if layer in candidates and successor.weighted
    ]
    return max(reversed(block_outputs or candidates), key=lambda layer: layer.shape[0]).name


@dataclass(frozen=True)
class _FeatureImportanceLoss(PerMemberLoss):
    layer_name: str | None
    probe_count: int
    probe_distance: float

    def __call__(self, model: Model, images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        key = f"bfa_{id(model)}"
        if key not in state.buffers:
            layer = state.cache[key] = self._find_layer(model, state.x)
            parts = [self._compute_importance(model, layer, rows, state) for rows in state.list_batches()]
            state.buffers[key] = torch.cat(parts)
        _, (features,) = model.tap(images, [state.cache[key].name])
        return (state.buffers[key][batch.sample_index] * features).flatten(1).sum(1)

    def _find_layer(self, model: Model, x: Tensor) -> LayerInfo:
        layers = {layer.name: layer for layer in model.layers(x)}
        if self.layer_name and self.layer_name not in layers:
            raise make_unknown_name_error("layer", self.layer_name, layers)
        return layers[
            self.layer_name or find_middle_layer(list(layers.values()), (model.size or x.shape[2:])[0])
        ]

    def _compute_importance(self, model: Model, layer: LayerInfo, rows: slice, state: AttackState) -> Tensor:
        """Sum the logit's gradient at `layer` over probes, each along the previous probe's loss gradient."""
        x = state.x[rows]
        y = state.y[rows]
        normalize = L2ThreatModel().normalize_direction
        # The paper's distance is for 224×224 RGB images; other sizes keep its change per pixel.
        distance = self.probe_distance * (x[0].numel() / (3 * 224**2)) ** 0.5
        # The gradient of a zero that is added to the layer's output equals that of the output.
        offset = x.new_zeros(len(x), *layer.shape, requires_grad=True)
        intervention = (x.new_ones([1] * offset.ndim), offset)
        importance = torch.zeros_like(offset)
        probe = x
        for probe_index in range(self.probe_count + 1):
            is_last = probe_index == self.probe_count
            probe = probe.detach().requires_grad_()
            logits, _ = model.tap(probe, [], {layer.name: intervention})
            if probe_index:
                value = losses.logit(logits, y, state.targeted).sum()
                importance += torch.autograd.grad(value, offset, retain_graph=not is_last)[0]
            if not is_last:
                (gradient,) = torch.autograd.grad(losses.cross_entropy(logits, y, False).sum(), probe)
                probe = x + distance * normalize(gradient)
        return normalize(importance.reshape(len(x), -1, 1, 1)).view_as(importance)


def bfa(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    layer: str | None = None,
    probes: PositiveCount = 30,
    distance: NonNegativeFloat = 28,
) -> Iterative:
    """Black-box feature attack: suppresses the important features of a middle layer.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        layer: The layer's name. Default: a feature map at an eighth of the input's side.
        probes: Perturbed inputs from which importance is estimated. Default: 30.
        distance: Their L2 distance from a 224×224 RGB image; other sizes scale. Default: 28.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps, step_size, decay, loss=_FeatureImportanceLoss(layer, probes, distance)
    )
