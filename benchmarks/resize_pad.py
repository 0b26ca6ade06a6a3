"""resize-pad: its cost in accuracy, and what is left of it under each kind of attacker."""

import argparse
from typing import Any

import advhub
from common import load_photos, print_row, print_table_header

import fashion  # isort: skip

SCENARIOS = ["vanilla", "single-pattern", "ensemble-pattern", "eot"]


def print_model_row(
    name: str, model: Any, data: tuple[Any, Any], eps: float, attacked_count: int, patterns: int
) -> None:
    settings = {"models": {"a": model}, "defenses": "resize-pad", "progress": False}
    clean = advhub.transfer(data=data, attacks="fgsm", eps=0, **settings).results.clean_accuracy
    attacked_data = tuple(tensor[:attacked_count] for tensor in data)
    minimum_norm_results = advhub.transfer(
        data=(attacked_data[0] * 0.9999, attacked_data[1]), attacks="fmn(steps=20)", norm="l2", **settings
    ).results
    attacks = {scenario: f"scenario(kind='{scenario}', patterns={patterns})" for scenario in SCENARIOS}
    run = advhub.audit(
        {"a": advhub.defend(model, "resize-pad")},
        attacked_data,
        eps=eps,
        progress=False,
        attacks=attacks | {"default": "auto-whitebox"},
    )
    robust = run.results.set_index("attack").robust_accuracy
    accuracies = [*clean, 1 - minimum_norm_results.rate[1], *robust[[*SCENARIOS, "default"]]]
    print_row(name, *(f"{accuracy:.1%}" for accuracy in accuracies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--labels")
    parser.add_argument("--attacked", type=int, default=16, help="how many of the photos are attacked")
    parser.add_argument("--patterns", type=int, default=5)
    options = parser.parse_args()
    print_table_header("Model", "Clean, bare", "Clean", "Recovered", *SCENARIOS, "auto-whitebox")
    fashion_data = tuple(tensor[:1000] for tensor in fashion.load("t10k"))
    for name in ("plain", "linf-trained"):
        print_model_row(
            f"{name}, 0.1",
            advhub.load_model(fashion.trained(name), fixed_size=True),
            fashion_data,
            0.1,
            200,
            options.patterns,
        )
    data = load_photos(options.data, options.labels, 0, 200)[:2]
    print_model_row(
        "ResNet-18, 8/255",
        advhub.load_model("timm:resnet18.a1_in1k"),
        data,
        8 / 255,
        options.attacked,
        options.patterns,
    )


if __name__ == "__main__":
    main()
