"""Evaluation protocols. Each lists its cases, aggregates their results and builds its tables."""

from advhub.evaluation.protocols.base import EvaluationProtocol
from advhub.evaluation.protocols.blackbox import BlackboxProtocol
from advhub.evaluation.protocols.certify import CertifyProtocol
from advhub.evaluation.protocols.certifying_audit import CertifyingAuditProtocol
from advhub.evaluation.protocols.score import ScoreProtocol
from advhub.evaluation.protocols.transfer import TransferProtocol

__all__ = ["EvaluationProtocol", "create_protocol"]

_PROTOCOL_CLASSES: list[type[EvaluationProtocol]] = [
    TransferProtocol,
    CertifyingAuditProtocol,
    CertifyProtocol,
    ScoreProtocol,
    BlackboxProtocol,
]


def create_protocol(name: str) -> EvaluationProtocol:
    """Create the protocol of one run.

    Args:
        name: A valid `kind` setting.

    Returns:
        A new instance.
    """
    return {protocol_class.name: protocol_class for protocol_class in _PROTOCOL_CLASSES}[name]()
