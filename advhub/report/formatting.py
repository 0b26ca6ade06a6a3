"""Formats numbers and sentences for the terminal, the HTML report and failed assertions.

A `row` is a named tuple or a Series from a run's results.
"""

import math
import re
from typing import Any

from advhub.metrics import compute_wilson_interval
from advhub.report.verdicts import read_verdict
from advhub.results.run import Run
from advhub.results.schema import NO_DEFENSE, PATCH_NORM, UNION_NORM

AUDIT_LEGEND = "These attacks give an upper bound on robustness. A stronger one may do better."
TRANSFER_LEGEND = (
    "Success rate: the share fooled, of the images that the target gets right when clean. Small figures are "
    "95% intervals. A cell is white-box if the target is part of the source."
)

# By stored name: a `ThreatModel` would need torch, and the plugin that the run was made with.
_PER_PIXEL_NORMS = {"linf"}
_SUPPORT_LIMITS = {
    "l0": "up to {} values of an image, of which a color pixel has three",
    "l0-pixels": "up to {} pixels of an image",
    PATCH_NORM: "one square that covers up to {} of an image's area",
}
_LP_NORM_NAME = re.compile(r"l[\d.]+")


def format_distance(distance: float, norm: str) -> str:
    """Format `distance` under `norm`, as `N/255` if it is a whole number of levels for each pixel."""
    levels = distance * 255
    if norm in _PER_PIXEL_NORMS and abs(levels - round(levels)) < 1e-5:
        return f"{round(levels)}/255"
    return f"{distance:.4g}"


def format_budget(row: Any) -> str:
    """Format the norm and eps of `row`, such as `linf eps 8/255`."""
    if row.norm == UNION_NORM:
        budgets = (budget.split("=") for budget in row.union_of.split(", "))
        return " or ".join(f"{norm} eps {format_distance(float(eps), norm)}" for norm, eps in budgets)
    return "no eps" if math.isnan(row.eps) else f"{row.norm} eps {format_distance(row.eps, row.norm)}"


def format_percent(fraction: float, decimals: int = 0) -> str:
    """Format `fraction` as a percentage with `decimals`. Only 0 and 1 give 0% and 100%; NaN gives a dash."""
    if math.isnan(fraction):
        return "–"
    percentage = 100 * fraction
    if 0 < fraction < 1:
        resolution = 10**-decimals
        percentage = min(100 - resolution, max(resolution, percentage))
    return f"{percentage:.{decimals}f}%"


def format_interval(low: float, high: float) -> str:
    """Format the fractions `low` and `high` as percentages without the sign, such as `41-93`."""
    return f"{format_percent(low)[:-1]}-{format_percent(high)[:-1]}"


def compute_robust_interval(row: Any) -> tuple[float, float]:
    """Return the 95% confidence interval of the robust accuracy in `row`, or NaN without valid images."""
    valid_count = row.images - row.errors
    if not valid_count:
        return math.nan, math.nan
    return compute_wilson_interval(round(row.robust_accuracy * valid_count), valid_count)


def format_target(row: Any) -> str:
    """Format the target model of `row`, with its defense."""
    return str(row.target) if row.defense == NO_DEFENSE else f"{row.target} behind {row.defense}"


def format_threat(row: Any) -> str:
    """Format the budget and the goal of `row`, and a black-box audit's access and query budget."""
    goal = f"targeted ({row.targets})" if row.targeted else "untargeted"
    access = f", {row.access}, up to {row.max_queries:,} queries" if hasattr(row, "access") else ""
    return f"{format_budget(row)}, {goal}{access}"


def format_attack(row: Any) -> str:
    """Format the attack and source of `row`, and its seed if the run has `seeds`."""
    text = f"{row.attack} on {row.source}"
    return f"{text} (seed {row.seed})" if hasattr(row, "seed") else text


def describe_transfer_row(row: Any) -> str:
    """Return the success rate in `row` as a sentence."""
    return (
        f"{format_attack(row)} fooled {format_target(row)} on {row.successes} of the {row.eligible} "
        f"images that it gets right when clean: {format_percent(row.rate)} (95% interval "
        f"{format_interval(row.rate_low, row.rate_high)}%), at {format_threat(row)}."
    )


def describe_audit_row(row: Any) -> str:
    """Return the robust accuracy in `row` as a sentence, followed by its verdict."""
    if row.errors == row.images:
        return f"{format_target(row)} has no result at {format_threat(row)}, as the attacks failed."
    sentence = (
        f"{format_target(row)} keeps {format_percent(row.robust_accuracy)} accuracy under attack (95% "
        f"interval {format_interval(*compute_robust_interval(row))}%) at {format_threat(row)}, against "
        f"{format_percent(row.clean_accuracy)} when clean."
    )
    certified_accuracy = getattr(row, "certified_accuracy", math.nan)
    if not math.isnan(certified_accuracy):
        sentence += f" Its certified lower bound is {format_percent(certified_accuracy)}."
    verdict = read_verdict(row)
    return sentence if verdict is None else f"{sentence} Verdict: {verdict.verdict}."


def list_findings(run: Run) -> list[str]:
    """Summarize a run.

    Args:
        run: A finished run.

    Returns:
        One sentence for each target and defense: an audit's largest eps, or the most successful transfer.
    """
    rows: Any = run.headline
    if run.is_audit:
        by_eps = rows.sort_values("eps", kind="stable")
        largest = by_eps.drop_duplicates(["target", "defense", "norm", "targets"], keep="last")
        return list(map(describe_audit_row, largest.sort_index().itertuples()))
    rows = rows[rows.eligible > 0]
    if rows.empty:
        return ["No image was eligible, so there is no finding."]
    if rows.white_box.all():
        caveat = " No model was held out, so this is a white-box figure."
    else:
        caveat = ""
        rows = rows[~rows.white_box]
    worst = rows.sort_values("rate", ascending=False, kind="stable").drop_duplicates(["target", "defense"])
    return [describe_transfer_row(row) + caveat for row in worst.itertuples()]


def _describe_budgets(norm: str, budgets: list[float]) -> str:
    distances = " or ".join(format_distance(eps, norm) for eps in budgets)
    if norm in _PER_PIXEL_NORMS:
        return f"each pixel by up to {distances} of its range"
    if norm in _SUPPORT_LIMITS:
        return _SUPPORT_LIMITS[norm].format(distances)
    if _LP_NORM_NAME.fullmatch(norm):
        return f"an image by an {norm.upper()} distance of up to {distances}"
    return f"an image by a distance of up to {distances} under the {norm} norm"


def describe_threat(run: Run, knowledge: str = "") -> str:
    """Return the attacker's knowledge, budget and goal in `run`. `knowledge` replaces the first sentence."""
    rows = run.headline
    if knowledge:
        sentences = [knowledge]
    elif run.is_audit:
        sentences = ["The attacker knows each model, its weights and its defense."]
    elif run.kind == "score":
        sentences = ["Another tool crafted the images, so what the attacker knew is not verified."]
    else:
        sentences = ["The attacker knows only the source models, and asks the others nothing."]
    limits = [
        _describe_budgets(str(norm), sorted(set(group.eps)))
        for norm, group in rows.dropna(subset="eps").groupby("norm")
    ]
    if limits:
        sentences.append(f"It may change {', or '.join(limits)}.")
    else:
        sentences.append("The size of its change is not bounded.")
    mask = run.manifest.get("mask")
    if mask:
        sentences.append(
            f"Its change stays within a mask over {format_percent(mask['fraction'])} of the values."
        )
    goals = [
        "a class of its choice" if targeted else "any wrong class" for targeted in sorted(set(rows.targeted))
    ]
    condition = ", if no detector rejects the image" if "detection_rate" in rows else ""
    sentences.append(f"It wins with {' or with '.join(goals)}{condition}.")
    if run.manifest.get("eight_bit"):
        sentences.append("Images are rounded to 8 bits, as in a file.")
    return " ".join(sentences)


def format_class_name(run: Run, class_index: int) -> str:
    """Return the name of `class_index` in `run`, or its number if the models have no class names."""
    if class_index < 0:
        return "no answer"
    class_names = run.manifest.get("classes") or []
    return str(class_names[class_index]) if class_index < len(class_names) else f"class {class_index}"
