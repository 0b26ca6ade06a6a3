"""Measures held-out accuracy after an epoch, and recognizes catastrophic overfitting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from advhub.attacks import AttackProblem, Iterative
from advhub.evaluation.validator import compute_outputs
from advhub.metrics import compute_wilson_interval
from advhub.recipes import Recipe, TrainableClassifier, generate_permitted_images
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel
from advhub.training.data import TrainingData

EpochRecord = dict[str, float]  # one row of the learning curve

_ATTACKS = {
    "fgsm_accuracy": Iterative(steps=1),
    "pgd_accuracy": Iterative(steps=10, reach=2.5, random_start=True, early_stop=True),
}
_MIN_OVERFITTING_GAP = 0.2


def _classify_correctly(problem: AttackProblem, images: Tensor) -> Tensor:
    logits = compute_outputs(problem.model, images)[0]
    labels: Tensor = problem.criterion.labels
    return (logits.argmax(1) == labels) & logits.amax(1).isfinite()


def measure_accuracies(
    model: TrainableClassifier, recipe: Recipe, data: TrainingData, threat_model: ThreatModel, seed: int
) -> EpochRecord:
    """Validate the current weights.

    Args:
        model: The trained model.
        recipe: The training method.
        data: The images.
        threat_model: The permitted perturbations, at the full eps.
        seed: The seed of the attacks. It is the same in each epoch, so that epochs differ by weights alone.

    Returns:
        `clean_accuracy` and `selection_accuracy`; with eps, also `fgsm_accuracy` and `pgd_accuracy`, which
        counts the images that withstand both attacks. Without validation images, nothing.
    """
    counts: Counter[str] = Counter()
    context = ExecutionContext(seed=seed)
    with model.trainer.use_evaluation_mode():
        for batch_index, (x, y) in enumerate(data.iterate_validation_batches()):
            context = replace(context, seed=seed + batch_index)
            problem = AttackProblem.from_inputs(model, x, y, threat_model)
            survivors = problem.select_samples(_classify_correctly(problem, problem.inputs))
            counts["clean_accuracy"] += len(survivors)
            for column, attack in _ATTACKS.items() if threat_model.eps else ():
                if len(survivors):
                    x_adv = generate_permitted_images(attack, survivors, context)
                    survivors = survivors.select_samples(_classify_correctly(survivors, x_adv))
                counts[column] += len(survivors)
            if recipe.resists_white_box:
                counts["selection_accuracy"] += len(survivors)
            else:
                images = recipe.create_validation_inputs(problem, context)
                counts["selection_accuracy"] += int(_classify_correctly(problem, images).sum())
    return {column: count / len(data.validation_indices) for column, count in counts.items()}


def _compute_interval(accuracy: float, image_count: int) -> tuple[float, float]:
    return compute_wilson_interval(round(accuracy * image_count), image_count)


def resists_one_step_only(record: EpochRecord, image_count: int) -> bool:
    """Return whether PGD clearly breaks most images that withstand FGSM in `record`, of `image_count`."""
    fgsm_low = _compute_interval(record["fgsm_accuracy"], image_count)[0]
    pgd_high = _compute_interval(record["pgd_accuracy"], image_count)[1]
    return pgd_high < min(fgsm_low / 2, fgsm_low - _MIN_OVERFITTING_GAP)


def has_overfitted_catastrophically(records: Sequence[EpochRecord], image_count: int) -> bool:
    """Decide whether robustness has collapsed in the last epoch.

    Args:
        records: The learning curve so far.
        image_count: The number of validation images.

    Returns:
        Whether accuracy under PGD is below half of its best value and below that under FGSM, in both cases
        beyond the 95% intervals.
    """
    best_low = _compute_interval(max(record["pgd_accuracy"] for record in records), image_count)[0]
    pgd_high = _compute_interval(records[-1]["pgd_accuracy"], image_count)[1]
    fgsm_low = _compute_interval(records[-1]["fgsm_accuracy"], image_count)[0]
    return pgd_high < min(best_low / 2, fgsm_low)
