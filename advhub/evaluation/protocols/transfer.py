"""The transfer protocol."""

from collections.abc import Sequence

from advhub.evaluation.config.cases import EvaluationCase, ModelSpec
from advhub.evaluation.protocols.base import EvaluationProtocol


class TransferProtocol(EvaluationProtocol):
    """Attacks each undefended source, and scores the images on every model and behind every defense."""

    name = "transfer"
    default_attack = "auto-transfer"

    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """Return every model of the run."""
        return [ModelSpec((name,)) for name in model_names]
