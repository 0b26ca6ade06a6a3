"""Chooses the examples that the report shows, and writes their pictures."""

from collections import Counter
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from advhub.evaluation.aggregate.chunk_result_store import ChunkResultStore
from advhub.evaluation.aggregate.image_writer import to_pil_image
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.validator import OK, apply_perturbation

_MAX_EXAMPLE_COUNT = 8
_MAX_PICTURE_SIZE = (224, 224)


class _Example(NamedTuple):
    case_name: str
    image_index: int  # in the first chunk
    example_index: int  # in that chunk's `examples`


def _select_examples(plan: EvaluationPlan, store: ChunkResultStore) -> list[_Example]:
    """Take the cases in rotation, largest eps first, and prefer the images that were used least."""
    examples_by_case = []
    for case in sorted(plan.cases, key=lambda case: -(case.threat_model.eps or 0)):
        result = store.load_result(case.name, 0)
        if not result.examples or (case.is_added and case.threat_model.eps is None):
            continue
        examples_by_case.append(
            [
                _Example(case.name, index, example_index)
                for example_index, index in enumerate(result.examples["indices"].tolist())
                if result.samples["status"][index] == OK
                and plan.sample_indices[index] not in case.skipped_samples
            ]
        )
    candidates = [example for example in chain(*zip_longest(*examples_by_case)) if example]
    selected: list[_Example] = []
    use_counts: Counter[int] = Counter()
    while candidates and len(selected) < _MAX_EXAMPLE_COUNT:
        counts = [use_counts[example.image_index] for example in candidates]
        selected.append(candidates.pop(counts.index(min(counts))))
        use_counts[selected[-1].image_index] += 1
    return selected


def write_gallery(plan: EvaluationPlan, store: ChunkResultStore, directory: Path) -> list[dict[str, Any]]:
    """Write the clean image, the amplified perturbation and the adversarial image of a few examples.

    Args:
        plan: The plan.
        store: The run's results.
        directory: The pictures are written to its subdirectory `gallery`.

    Returns:
        The manifest's `gallery`: each example's case, image index, image name and amplification.
    """
    entries = []
    for number, example in enumerate(_select_examples(plan, store)):
        pixels = plan.images.read_pixels([plan.sample_indices[example.image_index]])[0]
        clean = as_float(pixels)
        perturbation = store.load_result(example.case_name, 0).examples["perturbation"][example.example_index]
        adversarial = as_float(apply_perturbation(pixels, perturbation))
        gain = 0.5 / max(float((adversarial - clean).abs().max()), 1e-6)
        images = {"clean": clean, "change": 0.5 + gain * (adversarial - clean), "adversarial": adversarial}
        (directory / "gallery").mkdir(exist_ok=True)
        for name, image in images.items():
            picture = to_pil_image(image.clamp(0, 1))
            resampling = Image.Resampling.NEAREST if name == "change" else Image.Resampling.BICUBIC
            picture.thumbnail(_MAX_PICTURE_SIZE, resampling)
            picture.save(directory / f"gallery/{number}-{name}.png", compress_level=1)
        image_name = plan.image_names[plan.sample_indices[example.image_index]]
        entries.append(
            {"case": example.case_name, "place": example.image_index, "image": image_name, "gain": gain}
        )
    return entries
