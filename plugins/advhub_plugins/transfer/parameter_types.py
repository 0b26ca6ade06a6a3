"""Validated types of the attacks' parameters."""

from typing import Annotated

from pydantic import Field

PositiveCount = Annotated[int, Field(ge=1, le=1_000_000)]
StepSize = Annotated[float, Field(gt=0)] | None  # in the threat model's norm; None: a fraction of eps
NonNegativeFloat = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
ResizeRate = Annotated[float, Field(ge=1, le=4)]
Rmsd = Annotated[float, Field(gt=0, lt=255)] | None  # on the 0–255 scale
