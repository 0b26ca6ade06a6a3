"""Stops a run whose clean accuracy shows that the labels or the preprocessing are wrong."""

from advhub.errors import InputError
from advhub.metrics import Array, compute_wilson_interval


def check_accuracy(model_name: str, predictions: Array, labels: Array, class_count: int) -> None:
    """Check that a model's clean accuracy is better than chance.

    Args:
        model_name: The model's name, for the message.
        predictions: The predicted class of each clean image.
        labels: The class of each image.
        class_count: The number of classes.

    Raises:
        InputError: The accuracy is at chance level. The message names the probable cause.
    """
    correct_count = int((predictions == labels).sum())
    chance = 1 / class_count
    lower_bound, upper_bound = compute_wilson_interval(correct_count, len(labels))
    is_near_chance = lower_bound <= chance + 0.05 and upper_bound < chance + (1 - chance) / 4
    if not (is_near_chance or (correct_count == 0 and len(labels) >= 5)):
        return
    min_shifted_accuracy = max(0.4, 2 * chance)
    if (predictions < 0).all():
        cause = "Its outputs are NaN or infinite; check its weights and its input_range, mean and std."
    elif (predictions == labels - 1).mean() > min_shifted_accuracy:
        cause = "The labels seem to count from 1; subtract 1 from each."
    elif (predictions == labels + 1).mean() > min_shifted_accuracy:
        cause = "The model's classes seem to count from 1; add 1 to each label."
    else:
        cause = (
            "Check that the labels are this model's classes, and its input_range, mean and std; `advhub "
            "doctor` tries the usual ones."
        )
    raise InputError(
        f"Model {model_name!r} gets {correct_count} of {len(labels)} clean images right, which is no better "
        f"than chance. {cause} If that is expected, pass --no-check-accuracy (check_accuracy=False)."
    )
