"""Certification on Fashion-MNIST beside Cohen et al.'s fixed sample, and its soundness on linear models.

python certification.py [--images N] [--trials N] [accuracy] [soundness] [attack]
"""

import argparse
import time

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

import advhub
from common import print_environment, print_row, print_table_header

import fashion  # isort: skip

SIGMA = 0.5
RADII = [0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5]
ALPHA = 0.001


def train_smoothed_network() -> nn.Module:
    """The network is small, as the reference takes 100,100 forward passes for each image."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    x, y = fashion.load("train")
    return advhub.train_model(
        network, (x, y), method="gaussian", sigma=SIGMA, epochs=5, limit=10_000, progress=False
    )


@torch.no_grad()
def certify_with_fixed_sample(network: nn.Module, x: Tensor, y: Tensor) -> np.ndarray:
    """Return the radius of Cohen et al.'s CERTIFY for each image, or -1 if it abstains or is wrong.

    Noise in the pixels reaches the first layer's outputs as a Gaussian with a known covariance. Drawing it
    there gives votes of the same distribution at a twelfth of the random numbers.
    """
    weight = network[1].weight.double()
    factor = torch.linalg.cholesky(SIGMA**2 * weight @ weight.T).float()
    generator = torch.Generator().manual_seed(1)

    def count_votes(features: Tensor, vote_count: int) -> Tensor:
        noise = torch.randn(vote_count, len(factor), generator=generator)
        return network[2:](features + noise @ factor.T).argmax(1).bincount(minlength=10)

    radii = []
    for features, label in zip(network[:2](x), y, strict=True):
        bound = 0.0
        if count_votes(features, 100).argmax() == label:
            win_count = sum(int(count_votes(features, 2000)[label]) for _ in range(50))
            bound = stats.beta.ppf(ALPHA, win_count, 100_000 - win_count + 1)
        radii.append(SIGMA * stats.norm.ppf(bound) if bound > 0.5 else -1)
    return np.array(radii)


def compare_accuracy(network: nn.Module, x: Tensor, y: Tensor) -> None:
    reference_radii = certify_with_fixed_sample(network, x, y)
    print_table_header("Radii", "Cohen", "advhub", "Passes for each image", "CPU seconds")
    for radii in ([0.5, 1.0], RADII):
        start_time = time.process_time()
        results = advhub.certify_models(
            {"m": network}, (x, y), sigma=SIGMA, radii=radii, progress=False
        ).results
        print_row(
            ", ".join(f"{radius:g}" for radius in radii),
            ", ".join(f"{(reference_radii > radius).mean():.1%}" for radius in radii),
            ", ".join(f"{accuracy:.1%}" for accuracy in results.certified_accuracy),
            f"{results.queries_mean[0]:,.0f}",
            f"{time.process_time() - start_time:.0f}",
        )


def count_false_certificates(trial_count: int) -> None:
    """The class is the sign of one pixel's offset, so that an image's true radius is that offset."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    network[1].weight.data = torch.tensor([[0.0], [1.0]])
    network[1].bias.data = torch.tensor([0.0, -0.5])
    sigma = 0.125
    radii = [sigma * factor for factor in (0.25, 0.5, 1, 1.5, 2)]
    # The hardest case: each true radius is just below a requested one.
    true_radii = torch.tensor(radii).repeat(trial_count // len(radii)) - 1e-6
    data = (0.5 + true_radii.view(-1, 1, 1, 1), torch.ones(len(true_radii)).long())
    print_table_header("alpha", "Trials", "With any false certificate", "Permitted")
    for alpha in (0.001, 0.05):
        settings = {"sigma": sigma, "radii": radii, "alpha": alpha, "max_votes": 10_000, "progress": False}
        records = advhub.certify_models({"m": network}, data, **settings).records.drop_duplicates("image")
        false_count = (records.certified_radius.to_numpy() > true_radii.numpy()).sum()
        print_row(alpha, len(records), false_count, f"{alpha * len(records):g}")


def attack_certified_images(network: nn.Module, x: Tensor, y: Tensor) -> None:
    settings = {"eps": 1.0, "norm": "l2", "attacks": "auto-whitebox", "progress": False}
    run = advhub.audit({"m": network}, (x, y), defenses=f"smoothing(sigma={SIGMA})", **settings)
    row = run.headline.iloc[-1]
    print_table_header("Images", "Certified at 1", "Attacked at 1", "Certificates")
    check = run.checks[run.checks.check == "certificates hold"].iloc[0]
    print_row(len(x), f"{row.certified_accuracy:.1%}", f"{row.robust_accuracy:.1%}", check.detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["soundness", "accuracy", "attack"])
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--attacked", type=int, default=40)
    parser.add_argument("--trials", type=int, default=5000)
    arguments = parser.parse_args()
    print_environment("torch", "scipy")
    x, y = fashion.load("t10k")
    network = train_smoothed_network()
    if "soundness" in arguments.parts:
        count_false_certificates(arguments.trials)
    if "accuracy" in arguments.parts:
        compare_accuracy(network, x[: arguments.images], y[: arguments.images])
    if "attack" in arguments.parts:
        attack_certified_images(network, x[: arguments.attacked], y[: arguments.attacked])


if __name__ == "__main__":
    main()
