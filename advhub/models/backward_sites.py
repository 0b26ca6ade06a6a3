"""The operations of a network whose gradient a backward rule can replace, in any framework."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor

from advhub.models.image_ops import Size

SiteKind = Literal["output", "residual", "attention_input", "attention_logits", "relu", "max_pool"]


class PoolingWindow(NamedTuple):
    """The geometry of a pooling operation, in pixels.

    Attributes:
        kernel_size: The window's height and width.
        stride: The vertical and horizontal distance between windows.
        padding: The padding above and to the left of the input.
    """

    kernel_size: Size
    stride: Size
    padding: Size


@dataclass(frozen=True)
class BackwardSite:
    """One operation of a forward pass. Sites are equal across batch and image sizes.

    Attributes:
        kind: `relu` or `max_pool`; or the identity on one of these tensors: a layer's `output`, the output
            of a `residual` branch before its addition, an `attention_input` (query, key or value), or the
            `attention_logits` before their softmax.
        layer: The name of the innermost layer that runs it, as in `Model.layers`.
        index: The number of earlier sites of this kind and layer.
        shape: The shape of its input without the batch axis. Feature maps are channels-first, attention
            inputs are (heads, tokens, channels), and attention logits are (heads, queries, keys).
        window: The geometry of a `max_pool`.
    """

    kind: SiteKind
    layer: str
    index: int
    shape: tuple[int, ...] = field(compare=False)
    window: PoolingWindow | None = field(default=None, compare=False)


# (site, its input, the gradient of its output) -> the gradient of its input. It modifies neither tensor.
BackwardFunction = Callable[[BackwardSite, Tensor, Tensor], Tensor]
# From all sites of one network, in execution order, to the functions that replace their gradients.
BackwardRule = Callable[[Sequence[BackwardSite]], Mapping[BackwardSite, BackwardFunction]]
# A `BackwardFunction` that is bound to its site.
SiteBackward = Callable[[Tensor, Tensor], Tensor]


class SiteVisitor:
    """Receives the sites of a forward pass from an adapter, and tells it which gradients to replace.

    Args:
        selections: The result of each backward rule.

    Attributes:
        sites: The sites of the latest forward pass.
        selected_sites: The sites whose gradient a rule replaces.
    """

    def __init__(self, selections: Sequence[Mapping[BackwardSite, BackwardFunction]] = ()) -> None:
        self._selections = selections
        self.selected_sites = {site for selection in selections for site in selection}
        self.start_pass()

    def start_pass(self) -> None:
        """Forget the sites of the previous forward pass."""
        self.sites: list[BackwardSite] = []
        self._site_counts: Counter[tuple[SiteKind, str]] = Counter()

    def visit_site(
        self, kind: SiteKind, layer: str, shape: Sequence[int], window: PoolingWindow | None = None
    ) -> SiteBackward | None:
        """Record the next site.

        Args:
            kind: See `BackwardSite`.
            layer: See `BackwardSite`.
            shape: See `BackwardSite`.
            window: See `BackwardSite`.

        Returns:
            The function that replaces its gradient, or `None` to keep the gradient.
        """
        site = BackwardSite(kind, layer, self._site_counts[kind, layer], tuple(shape), window)
        self._site_counts[kind, layer] += 1
        self.sites.append(site)
        functions = [selection[site] for selection in self._selections if site in selection]
        if kind in ("relu", "max_pool"):  # two derivatives of one operation cannot be chained
            functions = functions[-1:]
        return partial(_chain_functions, functions, site) if functions else None


def _chain_functions(
    functions: Sequence[BackwardFunction], site: BackwardSite, x: Tensor, gradient: Tensor
) -> Tensor:
    for function in functions:
        gradient = function(site, x, gradient)
    return gradient
