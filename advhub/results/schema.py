"""The file names, column names and strings of a stored run."""

from enum import StrEnum

FORMAT_VERSION = 3

MANIFEST_FILE = "manifest.json"
RESULTS_FILE = "results.csv"
RECORDS_FILE = "records.csv"
TIMINGS_FILE = "timings.csv"
CHECKS_FILE = "checks.csv"
REPORT_FILE = "report.html"
INVENTORY_FILE = ".files.json"
TABLE_FILES = (RESULTS_FILE, RECORDS_FILE, TIMINGS_FILE, CHECKS_FILE)

CHUNK_DIRECTORY = "chunks"
HISTORY_DIRECTORY = "history"
DIAGNOSTIC_DIRECTORY = "diagnostics"
ARTIFACT_DIRECTORY = "artifacts"
IMAGE_DIRECTORIES = ("images", "clean", "gallery", ARTIFACT_DIRECTORY)
PLAN_FILE = f"{CHUNK_DIRECTORY}/plan.json"
GALLERY_PANELS = ("clean", "change", "adversarial")

WORST_CASE = "worst-case"
NO_DEFENSE = "none"
PATCH_NORM = "patch"
UNION_NORM = "union"  # of the worst case over several norms, whose budgets are in the column `union_of`
IGNORING_DEFENSE_SUFFIX = " (ignoring the defense)"

# These identify one row of the results, and its records.
ROW_KEY_COLUMNS = ["case", "target", "defense"]
TEXT_COLUMNS = [
    "union_of",
    *["attack", "source", "target", "defense", "norm", "targets", "fusion", "weights", "case", "access"],
    *["image", "status", "file", "found_by", "fitted_on", "check", "detail", "verdict", "verdict_reason"],
]
# Every format has these columns.
REQUIRED_COLUMNS = {
    RESULTS_FILE: [
        *ROW_KEY_COLUMNS,
        *["attack", "source", "eps", "norm", "targeted", "targets", "fusion", "weights", "white_box"],
        *["images", "errors", "gradients"],
    ],
    RECORDS_FILE: [
        *ROW_KEY_COLUMNS,
        *["attack", "source", "eps", "image", "label", "goal", "status"],
        *["clean_prediction", "prediction", "eligible", "success"],
    ],
    TIMINGS_FILE: [*ROW_KEY_COLUMNS, "seconds"],
}
CHECK_COLUMNS = ["target", "defense", "check", "status", "detail"]
STAGE_COLUMNS = [
    *["target", "defense", "norm", "eps", "targeted"],
    *["stage", "attacked", "broken", "queries", "gradients", "seconds"],
]


class Verdict(StrEnum):
    """How far the robust accuracy in an audit's worst-case row can be trusted."""

    CONVERGED = "converged"
    NOT_CONVERGED = "not-converged"
    UNRELIABLE = "unreliable"


def get_gallery_file(example_index: int, panel: str) -> str:
    """Return the relative path of one of the `GALLERY_PANELS` of the example at `example_index`."""
    return f"gallery/{example_index}-{panel}.png"
