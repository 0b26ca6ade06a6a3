"""The wrapper that turns a plugin's network into a `Model`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advhub import keys
from advhub.errors import InputError
from advhub.models.adapter import Network
from advhub.models.backward_rule_model import BackwardRuleModel, attach_site_visitor
from advhub.models.backward_sites import BackwardRule, BackwardSite, SiteVisitor
from advhub.models.base import AffineIntervention, LayerInfo, Model, make_image_shape_error
from advhub.models.call_errors import make_call_error
from advhub.models.image_ops import Size, resize_images
from advhub.models.input_format import InputConverter
from advhub.models.model_config import Decision, ModelConfig, OutputKind
from advhub.models.outputs import (
    NetworkOutput,
    clamp_infinite_logits,
    is_in_unit_range,
    resembles_probabilities,
    reshape_to_rows,
    select_logits,
)
from advhub.models.probing import cache_during_attack, isolate_inspection
from advhub.runtime import apply_cuda_backend_flags, get_current_context, get_max_batch_size, record_passes

_MAX_SURROGATE_IMAGES = 16


class Classifier(Model):
    """Converts images to a network's input format, and its output to logits, differentiably.

    Args:
        network: The framework's classifier.
        config: Its input format and output kind.
        origin: A digest of the loader and its options, or `None` if results must not be reused.

    Raises:
        InputError: `config` is incomplete or inconsistent.
    """

    def __init__(self, network: Network, config: ModelConfig, origin: str | None) -> None:
        super().__init__()
        config = ModelConfig.model_validate(dict(config))  # `model_copy` does not validate its updates
        self.network = network
        self.config = config
        self.origin = origin
        self.size = config.size
        self.crop = config.crop
        self.channels = config.channels
        self.classes = config.classes
        self.device = network.device
        self.framework = network.framework
        self._converter = InputConverter(config, self.device)
        self._is_size_supported: dict[Size, bool] = {}
        self._output_kind = config.output
        self._output_count = 0  # of the network's latest call; 0 until it is prepared
        self._class_indices = torch.tensor(config.class_map, device=self.device) if config.class_map else None
        if config.output_key is not None:
            network.select_output(config.output_key)
        if self.classes and config.class_map:
            self._validate_class_count(len(self.classes))
            self.classes = tuple(self.classes[index] for index in config.class_map)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_output_count": 0}

    @property
    def is_capturable(self) -> bool:
        """Whether a forward and backward pass is deterministic torch CUDA work that a graph can replay."""
        return self.network.is_capturable

    @property
    def gives_probabilities(self) -> bool:
        """Whether the logits are logarithms of outputs that may have saturated. Known after a first call."""
        return self._output_kind == "probabilities"

    def forward(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        """Compute logits; see `Model.forward`."""
        self._prepare(x, original_size)
        batch_size = get_max_batch_size(x)
        batches = x.split(batch_size) if len(x) > batch_size else (x,)
        recovers_logits = get_current_context().is_proposal or (x.requires_grad and torch.is_grad_enabled())
        if self.network._forward_hooks or self.network._forward_pre_hooks:  # only `__call__` runs them
            recovers_logits = False
        call_network = self.network.recover_logits if recovers_logits else self.network
        batch_logits = []
        with apply_cuda_backend_flags():
            for batch in batches:
                output = call_network(self._count_queries(self._convert_input(batch, original_size)))
                batch_logits.append(self._convert_output(output, batch, original_size))
                record_passes(batch_logits[-1:])
        return (torch.cat(batch_logits) if len(batch_logits) > 1 else batch_logits[0]).to(x.device)

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the layers that `tap` accepts; see `Model.layers`."""
        self._prepare(x)
        return self.network.layers(self._convert_input(x[:1].detach()))

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Compute logits while reading and editing layer outputs; see `Model.tap`."""
        self._prepare(x)
        device_edits = {
            name: (scale.to(self.device), shift.to(self.device))
            for name, (scale, shift) in (edits or {}).items()
        }
        with apply_cuda_backend_flags():
            output, features = self.network.tap(self._convert_input(x), read, device_edits)
        if isinstance(output, NetworkOutput) and not (
            get_current_context().is_proposal or output.scores.requires_grad
        ):
            output = output.scores
        logits = self._convert_output(output, x, None)
        record_passes([logits, *features])
        return logits.to(x.device), [feature.to(x.device) for feature in features]

    def with_backward_rules(self, rules: Sequence[BackwardRule], x: Tensor) -> Model:
        """Replace the gradients at the sites that `rules` select; see `Model.with_backward_rules`."""
        if not (rules and self.network.has_backward_sites):
            return self
        sites = cache_during_attack((self, "backward_sites"), lambda: self._list_backward_sites(x))
        selections = [rule(sites) for rule in rules]
        return BackwardRuleModel(self, self.network, selections) if any(selections) else self

    def _list_backward_sites(self, x: Tensor) -> tuple[BackwardSite, ...]:
        self._prepare(x)
        visitor = SiteVisitor()
        with isolate_inspection("sites"), torch.enable_grad(), attach_site_visitor(self.network, visitor):
            self(x[:1].detach().clone().requires_grad_())
        return tuple(visitor.sites)

    def make_trainable_copy(self, x: Tensor) -> Model:
        """Copy the model so that its parameters have gradients; see `Model.make_trainable_copy`."""
        network = self.network.make_trainable_copy()
        return Classifier(network, self.config, None) if network else super().make_trainable_copy(x)

    def with_config(self, **changes: Any) -> "Classifier":
        """Wrap the same network with another input format.

        Args:
            **changes: New values for fields of `ModelConfig`.

        Returns:
            A classifier whose results are never reused.
        """
        classifier = Classifier(self.network, ModelConfig(**self.config.model_dump() | changes), None)
        classifier._output_count = self._output_count
        classifier._converter.input_shape = self._converter.input_shape
        return classifier

    def get_decisions(self) -> list[Decision]:
        """Return the loader's decisions, and those made from the first calls."""
        decisions = dict(self.network.decisions)
        if self._converter.input_shape != self.config.input_shape:
            reason = "the model fails on images with four axes, and accepts flat rows"
            decisions["input_shape"] = Decision("input_shape", str(self._converter.input_shape), reason)
        if self._output_kind and not self.config.output:
            negation = "" if self.gives_probabilities else "not "
            reason = f"the outputs on real images are {negation}probability distributions"
            decisions["output"] = Decision("output", self._output_kind, reason)
        return list(decisions.values())

    def get_num_classes(self, x: Tensor) -> int:
        """Return the number of logits for images like `x`."""
        self._prepare(x)
        return len(self.config.class_map) if self.config.class_map else max(2, self._output_count)

    def is_random(self, x: Tensor) -> bool:
        """Determine whether the model is stochastic; see `Model.is_random`."""
        key = (self, "is_known_deterministic")
        return not cache_during_attack(key, self.network.is_known_deterministic) and super().is_random(x)

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Wrap the surrogates that the network finds on real images; see `Model.get_surrogates`."""
        return dict(cache_during_attack((self, "surrogates"), lambda: self._build_surrogates(x)))

    def _build_surrogates(self, x: Tensor) -> dict[str, Model]:
        self._prepare(x)
        image_count = min(_MAX_SURROGATE_IMAGES, get_max_batch_size(x))
        with isolate_inspection("surrogates"):
            networks = self.network.make_surrogates(self._convert_input(x[:image_count].detach().clone()))
        return {name: self._wrap_surrogate(network) for name, network in networks.items()}

    def _wrap_surrogate(self, network: Network) -> Model:
        changes = {
            "input_shape": self._converter.input_shape,
            "output": network.config.output,
            "output_key": None,
        }
        surrogate = Classifier(network, self.config.model_copy(update=changes), None)
        surrogate._output_kind = self._output_kind or "logits"  # decides for a single output in [0, 1]
        return surrogate

    def compute_fingerprint(self, shape: Sequence[int]) -> str | None:
        """Digest the loader, the network's current state and the config; see `Model.compute_fingerprint`."""
        return keys.combine_cache_keys(
            self.origin,
            self.network.compute_fingerprint(),
            self.config.model_dump(),
            self.device.type,
            keys.compute_source_digest(__name__),
        )

    def get_digest_state(self) -> object:
        """Return what represents this model in `advhub.state_digest.compute_state_digest`."""
        return self.compute_fingerprint(())

    def supports_input_size(self, x: Tensor, size: Size) -> bool:
        """Determine whether rescaled images keep their scale; see `Model.supports_input_size`."""
        self._prepare(x)
        return self._accepts_size(x, self._scale_size(size, (x.shape[2], x.shape[3])))

    def _scale_size(self, size: Size, original_size: Size) -> Size:
        height, width = self.size or original_size
        return round(height * size[0] / original_size[0]), round(width * size[1] / original_size[1])

    def _accepts_size(self, x: Tensor, size: Size) -> bool:
        """Try each size once, unless the config states it: some networks take only multiples of a patch."""
        if self.config.fixed_size is not None:
            return not self.config.fixed_size
        if size not in self._is_size_supported:
            self._is_size_supported[size] = False
            # Each framework rejects a size with another exception type.
            with suppress(Exception), isolate_inspection("input size"), torch.no_grad():
                image = resize_images(x[:1].to(self.device, torch.float32), size)
                scores = reshape_to_rows(self.network(self._count_queries(self._converter(image))), 1)
                self._is_size_supported[size] = scores.shape[1] == self._output_count
        return self._is_size_supported[size]

    def _count_queries(self, inputs: Tensor) -> Tensor:
        vars(self.network)["query_count"] = self.network.query_count + len(inputs)  # skips a slow __setattr__
        return inputs

    def _convert_input(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        x = x.to(self.device, torch.float32)
        size = (x.shape[2], x.shape[3])
        target_size = self.size or original_size or size
        if original_size and original_size != size:
            scaled_size = self._scale_size(size, original_size)
            if self._accepts_size(x, scaled_size):
                target_size = scaled_size
        return self._converter(resize_images(x, target_size))

    def _prepare(self, x: Tensor, original_size: Size | None = None) -> None:
        """Call the network on two real images before its first use, to explain a failure."""
        if x.ndim != 4:
            raise make_image_shape_error(x)
        if self._output_count:
            return
        if not len(x):
            raise InputError(f"There are no images: x has the shape {tuple(x.shape)}.")
        with isolate_inspection("prepare"):
            # A hub's model is known to accept a batch, so a single image is not doubled for it.
            is_single = len(x) == 1 and self.network.is_deterministic_pretrained
            images = x.clone() if is_single else torch.cat([x[:1], x[-1:]])
            images = images.detach().to(self.device, torch.float32)
            images = resize_images(images, self.size or original_size or (x.shape[2], x.shape[3]))
            example = self._converter(images)
            try:
                scores = self._prepare_network(example)
            except Exception as error:
                flat_scores = self._try_flat_input(example)
                if flat_scores is None:
                    raise make_call_error(error, tuple(example.shape)) from error
                scores = flat_scores
        self._validate_class_count(max(2, scores.shape[1]))
        self._output_count = scores.shape[1]
        # This may call the network again. After the caller's own call, that would overwrite what hooks saved.
        if self._output_count > 1:
            self._output_kind = self._determine_output_kind(scores, x, original_size)

    def _prepare_network(self, example: Tensor) -> Tensor:
        scores = self.network.prepare(example)
        if scores is None:
            with torch.no_grad():
                scores = self.network(self._count_queries(example))
        return reshape_to_rows(scores, len(example))

    def _try_flat_input(self, example: Tensor) -> Tensor | None:
        """Switch to flat rows and return the scores, or return `None` if those fail too."""
        if self._converter.input_shape is None and not self.network.is_remote:
            with suppress(Exception):
                scores = self._prepare_network(example.flatten(1))
                if scores.shape[1] != example[0].numel():  # or it maps images to images
                    self._converter.input_shape = (-1,)
                    return scores
        return None

    def _validate_class_count(self, class_count: int) -> None:
        class_names = self.config.classes
        if class_names and len(class_names) != class_count:
            raise InputError(f"The model has {class_count} classes, but classes= names {len(class_names)}.")
        indices = self.config.class_map or ()
        if max(indices, default=0) >= class_count or len(set(indices)) < len(indices):
            raise InputError(
                f"class_map must list distinct outputs of the model, from 0 to {class_count - 1}, not "
                f"{indices!s:.80}."
            )

    def _convert_output(
        self, output: Tensor | NetworkOutput, x: Tensor, original_size: Size | None
    ) -> Tensor:
        if not isinstance(output, NetworkOutput):
            output = NetworkOutput(output)
        scores = reshape_to_rows(output.scores, len(x))
        if scores.shape[1] != self._output_count:
            self._validate_class_count(max(2, scores.shape[1]))
            self._output_count = scores.shape[1]
        is_proposal = get_current_context().is_proposal

        def determine_kind() -> OutputKind:
            return self._determine_output_kind(scores, x, original_size)

        # Reading the scores synchronizes with the host, so only the first proposal of an attack does it.
        output_kind = (
            cache_during_attack((self, "output_kind"), determine_kind) if is_proposal else determine_kind()
        )
        if output_kind != self._output_kind:
            self._output_kind = output_kind
        logits = select_logits(
            NetworkOutput(scores, output.logits, output.activation), output_kind, is_proposal
        )
        if not (is_proposal or self.config.output):
            logits = clamp_infinite_logits(logits)
        return logits if self._class_indices is None else logits[:, self._class_indices]

    def _determine_output_kind(self, scores: Tensor, x: Tensor, original_size: Size | None) -> OutputKind:
        if self.config.output == "probabilities" and not is_in_unit_range(scores):
            raise InputError(
                f"output='probabilities' was stated, but the outputs are not: they range from "
                f"{scores.min().item():g} to {scores.max().item():g}. Use output='logits'."
            )
        if self.config.output:
            return self.config.output
        if not resembles_probabilities(scores):
            return "logits"
        if self.gives_probabilities:
            return "probabilities"
        # A few rows of logits can resemble probabilities by coincidence, so variants of an image must too.
        with isolate_inspection("output kind"), torch.no_grad():
            image = x[:1].detach()  # the variants of an 8-bit image are 8-bit too
            variants = torch.cat([image.flip(2), image.flip(3), (image * 127.5).floor() / 255, 1 - image])
            inputs = self._count_queries(self._convert_input(variants, original_size))
            output = self.network.recover_logits(inputs)
        if not resembles_probabilities(reshape_to_rows(output.scores, len(variants))):
            return "logits"
        if scores.shape[1] > 1 or output.activation == "sigmoid":
            return "probabilities"
        if self._output_kind is None:
            raise InputError("The model has one output. State output='logits' or output='probabilities'.")
        return self._output_kind
