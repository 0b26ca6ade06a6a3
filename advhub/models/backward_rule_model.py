"""A classifier whose gradients follow backward rules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from advhub.models.adapter import Network
from advhub.models.backward_sites import BackwardFunction, BackwardRule, BackwardSite, SiteVisitor
from advhub.models.base import AffineIntervention, Model, ModelOutput
from advhub.models.image_ops import Size
from advhub.models.wrapper import ModelWrapper


@contextmanager
def attach_site_visitor(network: Network, visitor: SiteVisitor | None) -> Iterator[None]:
    """Set `network.site_visitor` to `visitor` for the duration of a `with` block."""
    previous_visitor = network.site_visitor
    network.site_visitor = visitor
    try:
        yield
    finally:
        network.site_visitor = previous_visitor


class BackwardRuleModel(ModelWrapper):
    """Attaches a site visitor to a classifier's network during each call with gradients enabled.

    It has no fingerprint: the rules belong to the cache key of the attack that applies them.

    Args:
        model: The classifier.
        network: Its network.
        selections: The result of each rule for the network's sites.
    """

    def __init__(
        self, model: Model, network: Network, selections: Sequence[Mapping[BackwardSite, BackwardFunction]]
    ) -> None:
        super().__init__(model)
        self._network = network
        self._selections = selections

    def _attach_visitor(self) -> AbstractContextManager[None]:
        visitor = SiteVisitor(self._selections) if torch.is_grad_enabled() else None
        return attach_site_visitor(self._network, visitor)

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Call the classifier; see `Model.screen`."""
        with self._attach_visitor():
            return self.model.screen(x, original_size)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Read and edit the classifier's layers; see `Model.tap`."""
        with self._attach_visitor():
            return self.model.tap(x, read, edits)

    def with_backward_rules(self, rules: Sequence[BackwardRule], x: Tensor) -> Model:
        """Add `rules` after those that it already has; see `Model.with_backward_rules`."""
        model = self.model.with_backward_rules(rules, x)
        if not isinstance(model, BackwardRuleModel):
            return self
        return BackwardRuleModel(self.model, self._network, [*self._selections, *model._selections])

    def is_random(self, x: Tensor) -> bool:
        """Ask the classifier; see `Model.is_random`."""
        return self.model.is_random(x)

    def supports_input_size(self, x: Tensor, size: Size) -> bool:
        """Ask the classifier; see `Model.supports_input_size`."""
        return self.model.supports_input_size(x, size)
