"""Fast adversarial training. The cyclic learning rate that it needs is the schedule of every training."""

from advhub_plugins.recipes.pgd_at import PgdTraining


class FastTraining(PgdTraining):
    """Minimize the cross-entropy after a uniformly random start and one step of 1.25 eps."""

    def __init__(self) -> None:
        super().__init__(steps=1)
