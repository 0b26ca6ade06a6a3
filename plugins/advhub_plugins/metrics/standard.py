"""The metrics that every run reports. Rates are fractions."""

import numpy as np

from advhub.metrics import Array, Columns, Metric, Records, compute_wilson_interval


def create_transfer_rate_metric() -> Metric:
    """Count the successes among the eligible images: those that the target gets right when clean.

    Returns:
        A metric with the columns `eligible`, `successes`, `rate`, and Wilson's 95% interval in `rate_low`
        and `rate_high`.
    """

    def compute_columns(records: Records) -> Columns:
        eligible_count = int(records.eligible.sum())
        success_count = int(records.success.sum())
        low, high = compute_wilson_interval(success_count, eligible_count)
        return {
            "eligible": eligible_count,
            "successes": success_count,
            "rate": success_count / eligible_count if eligible_count else np.nan,
            "rate_low": low,
            "rate_high": high,
        }

    return compute_columns


def _is_in_top_k(top_classes: Array, classes: Array, k: int) -> Array:
    return np.asarray((top_classes[:, :k] == classes[:, None]).any(1))


def _compute_matching_rate(records: Records, k: int) -> float:
    if records.goal is None:
        return np.nan
    return records.mean(_is_in_top_k(records.top, records.goal, k) & ~records.rejected)


def create_clean_accuracy_metric() -> Metric:
    """Measure the fraction of clean images that the target accepts and classifies correctly.

    Returns:
        A metric with the column `clean_accuracy`.
    """
    return lambda records: {"clean_accuracy": float(records.correct.mean())}


def create_robust_accuracy_metric() -> Metric:
    """Measure the fraction of valid images that are correct when clean, and correct or rejected if attacked.

    Returns:
        A metric with the column `robust_accuracy`.
    """
    return lambda records: {"robust_accuracy": records.mean(records.robust)}


def create_matching_rate_metric() -> Metric:
    """Measure the fraction of valid images that are accepted and classified as their target class.

    Returns:
        A metric with the column `matching_rate`, which is NaN when untargeted.
    """
    return lambda records: {"matching_rate": _compute_matching_rate(records, 1)}


def create_top_5_metric() -> Metric:
    """Measure the accuracies and the matching rate among the five highest-scoring classes.

    Returns:
        A metric with the columns `clean_accuracy_top5`, `robust_accuracy_top5` and `matching_rate_top5`.
    """

    def compute_columns(records: Records) -> Columns:
        is_correct = _is_in_top_k(records.clean_top, records.label, 5) & ~records.clean_rejected
        is_robust = is_correct & (_is_in_top_k(records.top, records.label, 5) | records.rejected)
        return {
            "clean_accuracy_top5": float(is_correct.mean()),
            "robust_accuracy_top5": records.mean(is_robust),
            "matching_rate_top5": _compute_matching_rate(records, 5),
        }

    return compute_columns


def create_rmsd_metric() -> Metric:
    """Average the root mean square of the perturbations.

    Returns:
        A metric with the column `rmsd`, on the 0–255 scale.
    """
    return lambda records: {"rmsd": records.mean(records.rmsd)}


def create_linf_metric() -> Metric:
    """Find the largest change of any pixel value.

    Returns:
        A metric with the column `linf`, for pixels in [0, 1].
    """
    return lambda records: {"linf": float(max(records.linf[records.valid], default=np.nan))}


def create_l2_metric() -> Metric:
    """Average the Euclidean norm of the perturbations.

    Returns:
        A metric with the column `l2`, for pixels in [0, 1].
    """
    return lambda records: {"l2": records.mean(records.l2)}


def create_detection_metric() -> Metric:
    """Evaluate the target's detector on the clean images, and on the attacked images that it had right.

    Returns:
        A metric with the columns `detection_rate`, `false_alarms`, `roc_auc` and `detected_or_correct`,
        or with none if the target has no detector.
    """

    def compute_columns(records: Records) -> Columns:
        if records.alarm is None or records.clean_alarm is None:
            return {}
        alarms = records.alarm[records.valid & (records.clean_top[:, 0] == records.label)]
        clean_alarms = np.sort(records.clean_alarm)
        # The rank of each alarm among the clean ones; a tie counts half.
        ranks = (clean_alarms.searchsorted(alarms, "left") + clean_alarms.searchsorted(alarms, "right")) / 2
        return {
            "detection_rate": float((alarms > 0).mean()) if len(alarms) else np.nan,
            "false_alarms": float(records.clean_rejected.mean()),
            "roc_auc": float(ranks.mean()) / len(clean_alarms) if len(alarms) else np.nan,
            "detected_or_correct": records.mean(records.rejected | (records.top[:, 0] == records.label)),
        }

    return compute_columns
