"""Attacks that can only query their victim: the access levels, the enforced budget, and their interface."""

from advhub.queries.access import Access
from advhub.queries.base import QueryAttack, QueryLimit
from advhub.queries.batch import QueryBatch, QueryProblem
from advhub.queries.oracle import OracleAnswers, QueryOracle, query_victim
from advhub.queries.oracle_model import run_attack_on_oracle
from advhub.queries.search import Answer, GradientRequest, Query, Sample, Search
from advhub.queries.squares import SQUARE_SAMPLERS, SquareSampler, compute_square_side

__all__ = [
    "SQUARE_SAMPLERS",
    "Access",
    "Answer",
    "GradientRequest",
    "OracleAnswers",
    "Query",
    "QueryAttack",
    "QueryBatch",
    "QueryLimit",
    "QueryOracle",
    "QueryProblem",
    "Sample",
    "Search",
    "SquareSampler",
    "compute_square_side",
    "query_victim",
    "run_attack_on_oracle",
]
