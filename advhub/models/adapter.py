"""The interface that a model plugin implements."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from advhub.errors import InputError
from advhub.models.backward_sites import SiteVisitor
from advhub.models.base import NO_LAYER_ACCESS, AffineIntervention, LayerInfo, Model
from advhub.models.model_config import Decision, ModelConfig
from advhub.models.outputs import NetworkOutput


class Network(nn.Module):
    """A framework's classifier, called on torch tensors that are already in the format of `config`.

    `forward(x)` returns the model's real output, one row for each image, with its final activation. Unless
    `advhub.runtime.get_current_context().is_proposal` is true, it runs the user's unmodified code. In a
    proposal it may compute the same output with an optimized copy or a traced graph.

    Attributes:
        config: The input format and output kind that the model's source states.
        framework: The name shown in reports.
        device: The device of its inputs and outputs.
        is_deterministic_pretrained: Whether a name and the weights determine its behavior, as on a hub.
        is_remote: Whether another machine or process computes it, so that each query may cost money.
        execution_options: The loader's options that change no output, and so are in no cache key.
        query_count: The number of images that it has received. The host counts its own calls; an adapter
            adds what it sends beyond those, such as padding and repeated requests.
        reload: Loads it again. The host sets it for a model that came from a name or a file.
        decisions: What `record_decision` has recorded, by setting.
        has_backward_sites: Whether it uses `site_visitor`, and so supports backward rules.
        site_visitor: The host sets it for the duration of a call under backward rules. The adapter passes it
            the sites of each forward pass, and uses the gradients that it returns.
    """

    config: ModelConfig
    framework: str
    device: torch.device = torch.device("cpu")
    is_deterministic_pretrained: bool = False
    is_remote: bool = False
    execution_options: tuple[str, ...] = ()
    query_count: int = 0
    reload: Callable[[], "Network"] | None = None
    has_backward_sites: bool = False
    site_visitor: SiteVisitor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[str, Decision] = {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Make another process load a named model again, as few formats survive pickling."""
        if self.reload:
            return _reload_network, (self.reload, self.compute_weights_digest())
        return super().__reduce_ex__(protocol)

    @property
    def is_capturable(self) -> bool:
        """Whether a forward and backward pass is deterministic torch CUDA work that a graph can replay."""
        return False

    def is_known_deterministic(self) -> bool:
        """Return whether it is deterministic by construction, so that no test is needed."""
        return self.is_deterministic_pretrained

    def has_scores(self) -> bool:
        """Return false if its outputs only encode a predicted class. It is known after a first call."""
        return True

    def record_decision(self, setting: str, value: object, reason: str) -> None:
        """Record how a setting was determined. A later record of the same setting replaces it.

        Args:
            setting: The option's name, such as `size`, `input_range`, `classes` or `weights_key`.
            value: Its value. It is stored as text.
            reason: Where the value came from.
        """
        self.decisions[setting] = Decision(setting, str(value), reason)

    def select_output(self, key: str) -> None:
        """Choose the class scores among several outputs. The host calls it if `output_key` is stated.

        Args:
            key: The output's index or name.

        Raises:
            InputError: The network does not support this option.
        """
        raise InputError(f"output_key={key!r} does not apply to this {self.framework} model. Remove it.")

    def wrap_model(self, model: Model) -> Model:
        """Return what `load_model` returns for `model`, the classifier around this network."""
        return model

    def prepare(self, example: Tensor) -> Tensor | None:
        """Initialize before the first call. It is called again if the host retries with flat rows.

        Args:
            example: Real images, in the format of `config`: two or, for a hub's model, at least one.

        Returns:
            The class scores of `example` if it has computed them, which saves the host a call; else `None`.
        """
        return None

    def recover_logits(self, x: Tensor) -> NetworkOutput:
        """Run `forward`, and also return the input of the final activation from the same pass.

        The host calls this for proposals and gradients, never for a reported prediction. It compares both
        tensors in every call, and uses `scores` for each row in which they disagree.

        Args:
            x: Images in the format of `config`.

        Returns:
            The real output and, if it is exactly a softmax, log-softmax or sigmoid, that function's input.
        """
        return NetworkOutput(self(x))

    def make_surrogates(self, x: Tensor) -> dict[str, "Network"]:
        """Build networks whose gradients may guide an attack where this one's are masked.

        Args:
            x: Real images in the format of `config`.

        Returns:
            Networks with the same input format and classes, by a name that starts with a `SurrogateKind`.
        """
        return {}

    def make_trainable_copy(self) -> "Network | None":
        """Return a copy whose parameters require gradients, or `None` if torch does not hold them."""
        return None

    def offload_to_cpu(self) -> None:
        """Free the accelerator's memory if possible. The next call must still work."""

    def compute_fingerprint(self) -> str | None:
        """Return a digest of the current weights, code and state, or `None` if results must not be reused."""
        return None

    def compute_weights_digest(self) -> str | None:
        """Return a digest like `compute_fingerprint` that does not change with the first call."""
        return self.compute_fingerprint()

    def get_digest_state(self) -> object:
        """Return what represents this network in `advhub.state_digest.compute_state_digest`."""
        return self.compute_fingerprint()

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the layers that `tap` accepts; see `Model.layers`.

        Args:
            x: One image in the format of `config`.

        Raises:
            InputError: The network gives no access to its layers.
        """
        raise InputError(NO_LAYER_ACCESS)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention]
    ) -> tuple[Tensor | NetworkOutput, list[Tensor]]:
        """Run the network while reading and editing layer outputs; see `Model.tap`.

        Args:
            x: Images in the format of `config`.
            read: The names of the layers to read.
            edits: The scale and shift to apply to a layer's output, by layer name.

        Returns:
            The output as `forward` or `recover_logits` returns it, and the outputs of the layers in `read`.

        Raises:
            InputError: The network gives no access to its layers.
        """
        raise InputError(NO_LAYER_ACCESS)


def _reload_network(reload: Callable[[], Network], expected_digest: str | None) -> Network:
    network = reload()
    if network.compute_weights_digest() != expected_digest:
        raise InputError("A worker loaded other weights than the run began with. Give all the same files.")
    return network
