"""A PyTorch module as a `Network`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advhub.models import (
    INPUT_OF,
    Activation,
    AffineIntervention,
    LayerInfo,
    ModelConfig,
    Network,
    NetworkOutput,
    attach_site_visitor,
    cache_during_attack,
    reshape_to_rows,
)
from advhub.runtime import get_current_context
from advhub.state_digest import compute_state_digest
from advhub_plugins.pytorch.activation_head import call_with_head_tracker
from advhub_plugins.pytorch.backward_sites import visit_module_sites
from advhub_plugins.pytorch.interception import contains_torchscript
from advhub_plugins.pytorch.layer_access import list_layers, tap_layers
from advhub_plugins.pytorch.module_state import consists_of_stock_layers, get_global_hooks
from advhub_plugins.pytorch.optimized.half_precision import call_with_loss_scale
from advhub_plugins.pytorch.optimized.runner import OptimizedRunner
from advhub_plugins.pytorch.output_selection import find_score_key, get_output
from advhub_plugins.pytorch.surrogates import find_surrogates

_HALF_PRECISION_LOSS_SCALE = 16.0
_MIN_LOG_PROBABILITY = -100.0


class _SurrogateModule(nn.Module):
    """Calls a function of the user's module, which it does not register and so does not modify."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


class TorchAdapter(Network):
    """Runs a module in its own data type, and proposals on an optimized copy where that agrees with it.

    Args:
        module: The module. The adapter takes ownership: it moves it, freezes it and calls `eval`.
        config: The input format and output kind that its source states.
        device: The device on which it runs.
        tune: Whether proposals may use an optimized copy.
        library: The library and version that define it, or a digest of the file that it came from.
        reusable: Whether stored results may be reused while its state is unchanged.
        published: Whether `library` names a hub's library, and not a saved program.

    Attributes:
        original_module: The module. Changes to its hooks and attributes take effect on the next call.
        frozen_names: The parameters that required no gradient when it was loaded.
        runner: Chooses between it and its optimized copy.
    """

    framework = "pytorch"

    def __init__(
        self,
        module: nn.Module,
        config: ModelConfig,
        device: torch.device,
        tune: bool,
        library: str = "",
        reusable: bool = True,
        published: bool = True,
    ) -> None:
        super().__init__()
        self.original_module = module.eval().to(device)
        self.frozen_names = {name for name, weight in module.named_parameters() if not weight.requires_grad}
        for parameter in module.parameters():
            parameter.requires_grad_(False)
        self.config = config
        self.device = device
        self.is_deterministic_pretrained = published and bool(library)
        self.runner = OptimizedRunner(module, tune and self._list_weight_dtypes() in ([], [torch.float32]))
        self._library = library
        self._is_reusable = reusable
        self._is_offloaded = False
        self._is_torchscript = contains_torchscript(module)
        self.has_backward_sites = not (self.is_saved_program or self._is_torchscript)  # they accept no hooks
        self._input_dtype = torch.float32
        self._needs_loss_scale = False
        self._stated_output_key: str | None = None
        self._detected_output_key: str | None = None
        # Whether the current attack's passes need a head tracker. `None` until its first pass has run.
        self._tracks_head: bool | None = None
        self._activation: Activation | None = None

    @property
    def is_capturable(self) -> bool:
        """Whether proposals now come from a verified copy that has been captured as a CUDA graph."""
        return self.runner.is_capturable

    def is_known_deterministic(self) -> bool:
        """Return whether the module consists of unmodified, deterministic library layers."""
        return consists_of_stock_layers(self.original_module)

    def select_output(self, key: str) -> None:
        """Take the class scores from the entry of the module's output that has the index or name `key`."""
        self._stated_output_key = key

    def _list_weight_dtypes(self) -> list[torch.dtype]:
        parameters = self.original_module.parameters()
        return list(dict.fromkeys(weight.dtype for weight in parameters if weight.is_floating_point()))

    def prepare(self, example: Tensor) -> Tensor:
        """Find the input's data type and the output that holds the class scores; see `Network.prepare`."""
        self.query_count += len(example)  # this call, which the host does not see
        weight_dtypes = self._list_weight_dtypes()
        self._input_dtype = torch.float32
        try:
            with torch.no_grad():
                output = self._call_module(self.original_module, example)
        except RuntimeError:
            other_dtypes = [dtype for dtype in weight_dtypes if dtype != torch.float32]
            if not other_dtypes:
                raise
            self._input_dtype = other_dtypes[0]
            with torch.no_grad():
                output = self._call_module(self.original_module, example)
        if self._stated_output_key is None and not isinstance(output, Tensor):
            # The autograd graph tells a head from features, but not every module can record one.
            with suppress(RuntimeError), torch.enable_grad():
                output = self._call_module(self.original_module, example.detach().requires_grad_())
        scores = self._extract_scores(output, len(example))
        self._needs_loss_scale = torch.float16 in (*weight_dtypes, scores.dtype)
        return scores.detach()

    def _restore_device(self) -> None:
        if self._is_offloaded:
            self.to(self.device)
            self._is_offloaded = False

    def _call_module(self, module: nn.Module, x: Tensor) -> Any:
        self._restore_device()
        if module is self.original_module:  # a copy, as a module may write to its input
            x = x.to(self._input_dtype, copy=True, memory_format=torch.contiguous_format)
        if self.site_visitor is None:
            return module(x)
        with visit_module_sites(module, self.site_visitor):
            return module(x)

    def _extract_scores(self, output: Any, image_count: int) -> Tensor:
        if self._stated_output_key is not None:
            return get_output(output, self._stated_output_key)
        if isinstance(output, Tensor):
            return output
        if self._detected_output_key is None:
            self._detected_output_key, reason = find_score_key(output, image_count)
            self.record_decision("output_key", self._detected_output_key, reason)
        return get_output(output, self._detected_output_key)

    def _compute_scores(self, module: nn.Module, x: Tensor) -> Tensor:
        return self._extract_scores(self._call_module(module, x), len(x))

    def forward(self, x: Tensor) -> Tensor:
        """Return the module's real class scores for `x`; see `Network`."""
        if get_current_context().is_proposal:
            return self.recover_logits(x).scores
        return self._compute_scores(self.original_module, x)

    def recover_logits(self, x: Tensor) -> NetworkOutput:
        """Return the real scores and the input of a final activation; see `Network.recover_logits`."""
        self._restore_device()
        self._reset_head_tracking()
        function: Callable[[Tensor], Tensor]
        if get_current_context().is_proposal:
            function = self._compute_proposal
        else:
            function = partial(self._compute_stacked_output, self.original_module)
        if self._needs_loss_scale:
            return self._unstack_output(call_with_loss_scale(function, _HALF_PRECISION_LOSS_SCALE, x))
        return self._unstack_output(function(x))

    def _compute_proposal(self, x: Tensor) -> Tensor:
        visitor = self.site_visitor
        if visitor is None:
            return self.runner.compute_scores(x, self._compute_stacked_output)
        output = None
        if {site.kind for site in visitor.selected_sites} == {"relu"}:
            with attach_site_visitor(self, None):  # the copy is built and verified with its own gradients
                output = self.runner.compute_scores_with_sites(x, self._compute_stacked_output, visitor)
        return self._compute_stacked_output(self.original_module, x) if output is None else output

    def recover_module_logits(self, module: nn.Module, x: Tensor) -> NetworkOutput:
        """Like `recover_logits` for `x`, but call `module`: the same network in another mode or wrapper."""
        # Whether an activation is applied may depend on the mode, so the decision of the attack is not used.
        output, _ = call_with_head_tracker(partial(self._compute_scores, module), self._is_torchscript, x)
        return output

    @property
    def is_saved_program(self) -> bool:
        """Whether the module came from a TorchScript or torch.export file."""
        return bool(self._library) and not self.is_deterministic_pretrained

    def _reset_head_tracking(self) -> None:
        """Decide again in each attack, and in each call outside one, as the module may have changed."""

        def reset_decision() -> None:
            returns_logits = self.config.output == "logits" and self.is_known_deterministic()
            self._tracks_head = False if returns_logits else None

        cache_during_attack((self, "tracks_head"), reset_decision)

    def _compute_stacked_output(self, module: nn.Module, x: Tensor) -> Tensor:
        """Return one row of scores for each image or, if logits are recovered, a row of each."""
        if self._tracks_head is False:  # tracking slows every operation down
            return reshape_to_rows(self._compute_scores(module, x), len(x))
        output, is_edited = call_with_head_tracker(
            partial(self._compute_scores, module), self._is_torchscript, x
        )
        if self._tracks_head is None:
            self._tracks_head = is_edited or output.logits is not None
        scores = reshape_to_rows(output.scores, len(x))
        if output.logits is None:
            return scores
        if output.activation != self._activation:
            self._activation = output.activation
        if output.activation == "log_softmax":  # the logarithm of zero has no finite value or gradient
            scores = scores.detach().clamp_min(_MIN_LOG_PROBABILITY)
        return torch.stack([scores, output.logits.reshape(scores.shape)], 1)

    def _unstack_output(self, stacked: Tensor) -> NetworkOutput:
        if stacked.ndim == 2:
            return NetworkOutput(stacked)
        scores, logits = stacked.unbind(1)
        return NetworkOutput(scores, logits, self._activation)

    def make_surrogates(self, x: Tensor) -> dict[str, Network]:
        """Build tempered, straight-through and inner variants; see `Network.make_surrogates`."""
        if self.is_deterministic_pretrained and self.is_known_deterministic():
            return {}
        module = self.original_module
        functions = find_surrogates(module, partial(self._compute_scores, module), x)
        return {name: self._wrap_surrogate(function) for name, function in functions.items()}

    def _wrap_surrogate(self, function: Callable[[Tensor], Tensor]) -> Network:
        def compute_scores(x: Tensor) -> Tensor:
            self._restore_device()
            return function(x)

        module = _SurrogateModule(compute_scores)
        surrogate = TorchAdapter(module, ModelConfig(), self.device, tune=False, reusable=False)
        surrogate._is_torchscript = self._is_torchscript
        return surrogate

    def make_trainable_copy(self) -> Network | None:
        """Return a copy whose parameters require gradients, or `None` if the module has none."""
        module = copy.deepcopy(self.original_module)
        network = TorchAdapter(module, self.config, self.device, tune=False, reusable=False)
        return network.requires_grad_() if list(network.parameters()) else None

    def offload_to_cpu(self) -> None:
        """Move the module to the CPU until its next call, and free its optimized copy."""
        if self.device.type != "cpu":
            self.runner.discard_copy()
            self._is_offloaded = True
            self.cpu()

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the submodules that `tap` accepts; see `Network.layers`."""
        module = self.original_module
        if self.is_saved_program:  # its layers accept no hooks
            return super().layers(x)
        return list_layers(module, partial(self._call_module, module), x)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention]
    ) -> tuple[NetworkOutput, list[Tensor]]:
        """Run the module while reading and editing its submodules' outputs; see `Network.tap`."""
        self._reset_head_tracking()
        module = self.original_module
        hooked_module = module
        names = {name.removeprefix(INPUT_OF) for name in (*read, *edits)}
        # The optimized copy fuses single layers, and preserves only the outputs of whole blocks.
        taps_blocks = all(list(module.get_submodule(name).children()) for name in names)
        if names >= set(read) and taps_blocks and self.site_visitor is None:
            optimized = self.runner.get_verified_module(x, self._compute_stacked_output)
            if optimized is not None and all(map(optimized.analysis.is_output_preserved, names)):
                module = optimized
                hooked_module = optimized.module
        with tap_layers(hooked_module, read, edits, module is not self.original_module) as activations:
            output = self._unstack_output(self._compute_stacked_output(module, x))
        return output, [activations[name] for name in read]

    def compute_fingerprint(self) -> str | None:
        """Digest the module's current weights, attributes, hooks and code; see `Network`."""
        if not self._is_reusable:
            return None
        return compute_state_digest(self.original_module, get_global_hooks(), self._library)

    def compute_weights_digest(self) -> str | None:
        """Digest the module's parameters and buffers; see `Network.compute_weights_digest`."""
        module = self.original_module
        tensors = [*module.parameters(), *module.buffers()]
        return compute_state_digest(tensors) if self._is_reusable else None
