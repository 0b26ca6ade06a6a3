"""Published changes to a surrogate's backward pass, as functions of the form `f(sites)`."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.models import BackwardFunction, BackwardRule, BackwardSite


def make_sgm_rule(gamma: float = 0.2) -> BackwardRule:
    """Skip gradient method (Wu et al., 2020): scale the gradient through residual branches.

    As in the authors' code, the first branch at each output shape keeps its gradient.

    Args:
        gamma: The factor.

    Returns:
        The rule.
    """

    def select_sgm_sites(sites: Sequence[BackwardSite]) -> dict[BackwardSite, BackwardFunction]:
        branches = [site for site in sites if site.kind == "residual"]
        return {
            site: lambda _site, _x, gradient: gamma * gradient
            for previous, site in pairwise(branches)
            if site.shape == previous.shape
        }

    return select_sgm_sites


def make_bpa_rule(sharpness: float = 10.0) -> BackwardRule:
    """Backward propagation attack (Wang et al., 2023): differentiate late ReLUs and max pooling smoothly.

    Late ReLUs are those at the two smallest resolutions, after the first residual block there, if any.

    Args:
        sharpness: The factor of the values in the softmax that distributes a pooling window's gradient.

    Returns:
        The rule.
    """

    def select_bpa_sites(sites: Sequence[BackwardSite]) -> dict[BackwardSite, BackwardFunction]:
        pools = [site for site in sites if site.kind == "max_pool"]
        maps = [site for site in sites if site.kind in ("relu", "residual") and len(site.shape) == 3]
        late_heights = sorted({site.shape[1] for site in maps} - {1})[:2]
        late_sites = [site for site in maps if site.shape[1] in late_heights]
        kinds = [site.kind for site in late_sites]
        start = kinds.index("residual") + 2 if "residual" in kinds else 0  # a ReLU follows the addition
        relus = [site for site in late_sites[start:] if site.kind == "relu"]
        pool_function: BackwardFunction = partial(_differentiate_soft_pool, sharpness)
        return dict.fromkeys(pools, pool_function) | dict.fromkeys(relus, _differentiate_silu)

    return select_bpa_sites


def _differentiate_silu(_site: BackwardSite, x: Tensor, gradient: Tensor) -> Tensor:
    input_gradient: Tensor = torch.ops.aten.silu_backward(gradient, x)
    return input_gradient


def _differentiate_soft_pool(sharpness: float, site: BackwardSite, x: Tensor, gradient: Tensor) -> Tensor:
    """Distribute each window's gradient by a softmax, in which the padding counts as zeros."""
    assert site.window
    kernel_size, stride, (top, left) = site.window
    height, width = ((gradient.shape[2 + axis] - 1) * stride[axis] + kernel_size[axis] for axis in (0, 1))
    padding = (left, width - left - x.shape[3], top, height - top - x.shape[2])
    windows = F.unfold(F.pad(sharpness * x, padding), kernel_size, stride=stride)
    shares = windows.unflatten(1, (x.shape[1], -1)).softmax(2) * gradient.flatten(2)[:, :, None]
    padded_gradient = F.fold(shares.flatten(1, 2), (height, width), kernel_size, stride=stride)
    return F.pad(padded_gradient, [-amount for amount in padding])


def make_tgr_rule(attention: float = 0.25, qkv: float = 0.75, mlp: float = 0.5) -> BackwardRule:
    """Token gradient regularization (Zhang et al., 2023): zero extreme token gradients, and scale the rest.

    Args:
        attention: The factor at the attention logits.
        qkv: The factor at the queries, keys and values.
        mlp: The factor at the residual branch that follows each attention branch.

    Returns:
        The rule.
    """

    def select_tgr_sites(sites: Sequence[BackwardSite]) -> dict[BackwardSite, BackwardFunction]:
        functions: dict[BackwardSite, BackwardFunction] = {}
        branch_count = 2  # since the latest attention
        for site in sites:
            if site.kind == "attention_input":
                functions[site] = partial(_regularize_tokens, qkv)
            elif site.kind == "attention_logits":
                functions[site] = partial(_regularize_attention, attention)
                branch_count = 0
            elif site.kind == "residual":
                branch_count += 1
                if branch_count == 2 and len(site.shape) == 2:
                    functions[site] = partial(_regularize_tokens, mlp)
        return functions

    return select_tgr_sites


def _find_extremes(gradient: Tensor, dim: int) -> Tensor:
    return torch.cat([gradient.argmin(dim, keepdim=True), gradient.argmax(dim, keepdim=True)], dim)


def _regularize_tokens(factor: float, _site: BackwardSite, _x: Tensor, gradient: Tensor) -> Tensor:
    """Zero the lowest and the highest token gradient of each channel."""
    return (factor * gradient).scatter_(-2, _find_extremes(gradient, -2), 0)


def _regularize_attention(factor: float, _site: BackwardSite, _x: Tensor, gradient: Tensor) -> Tensor:
    """Zero the rows and columns of the lowest and the highest gradient of each head."""
    key_count = gradient.shape[3]
    extremes = _find_extremes(gradient.flatten(2), 2)
    row_factors = torch.full_like(gradient[:, :, :, 0], factor).scatter_(2, extremes // key_count, 0)
    column_factors = torch.ones_like(gradient[:, :, 0]).scatter_(2, extremes % key_count, 0)
    return gradient * row_factors[:, :, :, None] * column_factors[:, :, None]
