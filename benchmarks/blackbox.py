"""Success and queries of the black-box attacks on photos, and Square against ART's and torchattacks'.

    python benchmarks/blackbox.py table PHOTOS --labels TABLE [--device cuda] [--victim SPEC --surrogate SPEC]
    python benchmarks/blackbox.py summary
    python benchmarks/blackbox.py square [PHOTOS --labels TABLE --victim timm:NAME]

`table` runs each setting's attacks on each victim; --setting and --attack select a part, and may be repeated.
A SPEC is anything that `advhub.load_model` accepts, such as timm:DIRECTORY. Each block of photos is stored
under --cache when it is finished, and is skipped afterwards. `summary` prints the stored rows.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import advhub
from advhub import keys
from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.attacks.base import enter_attack_context
from advhub.models import Model
from advhub.queries import Access, QueryOracle, QueryProblem, query_victim
from advhub.runtime import ExecutionContext, get_current_context
from advhub.threats import create_threat_model
from common import NormalizedNetwork, load_photos, print_environment, print_row, print_table_header

SURROGATES = ["timm:resnet18.a1_in1k", "timm:mobilenetv3_large_100.ra_in1k", "timm:efficientnet_b0.ra_in1k"]
VICTIMS = ["timm:deit_tiny_patch16_224.fb_in1k", "timm:mobilenetv2_100.ra_in1k"]
DEFAULT_ATTACK = "auto-blackbox"
# With labels, BASES runs as in its paper: its sequence of images gets no feedback from the victim. The hybrid
# attack of Suya et al. (USENIX Security 2020) continues from the transfer image with a query attack.
HYBRID_ATTACK = f"{DEFAULT_ATTACK}(guided_queries=0)"
SQUARE_REPEATS = 3  # the libraries take turns, and the table has the medians
SETTINGS = {  # access, eps, max_queries, targeted
    "scores": ("scores", "8/255", 100, False),
    "labels": ("labels", "8/255", 100, False),
    "targeted": ("scores", "16/255", 500, True),
}
PEERS = {
    "scores": ["gfcs", "bases", "query-square"],
    "labels": ["bases", HYBRID_ATTACK, "rays"],
    "targeted": ["gfcs", "bases"],
}


class CachedTransfer(Attack):
    """A transfer attack, whose image for a photo serves all victims and access levels."""

    def __init__(self, directory: Path, attack_name: str) -> None:
        self.directory = directory
        self.attack_name = attack_name

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        paths = [
            self.directory
            / keys.compute_digest(keys.compute_array_digest(x.cpu().numpy()), label, problem.threat_model.eps)
            for x, label in zip(problem.inputs, problem.criterion.labels.tolist(), strict=True)
        ]
        missing = [index for index, path in enumerate(paths) if not path.exists()]
        if missing:
            self.directory.mkdir(parents=True, exist_ok=True)
            result = advhub.attack(self.attack_name).generate(
                problem.select_samples(torch.tensor(missing)), context
            )
            for index, image in zip(missing, result.x_adv, strict=True):
                torch.save((image * 255).round().byte().cpu(), paths[index])
        images = torch.stack(list(map(torch.load, paths))) / 255
        return AttackResult.from_images(images.to(problem.inputs.device))


def attack_block(
    attack_name: str,
    setting: str,
    victim: Model,
    surrogates: Sequence[Model],
    photos: tuple[Tensor, Tensor, Tensor],
    context: ExecutionContext,
) -> pd.DataFrame:
    """Attack the photos that `victim` gets right in one batch, through the oracle of a black-box audit."""
    access, eps, max_queries, targeted = SETTINGS[setting]
    x, y, targets = photos
    problem = AttackProblem.from_inputs(
        victim, x, targets if targeted else y, create_threat_model("linf", eps), targeted=targeted
    )
    is_correct = query_victim(victim, problem.inputs).logits.argmax(1).cpu() == y
    problem = problem.select_samples(is_correct.to(victim.device))
    if not len(problem):
        return pd.DataFrame(columns=["photo", "success", "queries", "found_by"], dtype=int)
    parameters = {"transfer": "cached-transfer"} if attack_name.startswith(DEFAULT_ATTACK) else {}
    attack = advhub.attack(attack_name, **parameters)
    oracle = QueryOracle(problem, max_queries, Access.parse_name(access), is_quantized=True)
    with enter_attack_context(context):
        result = attack.run_queries(problem, QueryProblem(oracle, surrogates), get_current_context())
    is_success = problem.criterion.is_satisfied(query_victim(victim, result.x_adv).logits.argmax(1))
    is_success &= problem.threat_model.is_within_budget(problem.inputs, result.x_adv)
    columns = {"success": is_success.tolist(), "queries": oracle.query_counts, "found_by": result.stage}
    return pd.DataFrame({"photo": problem.sample_ids.tolist(), **columns})


def run_table(arguments: argparse.Namespace) -> None:
    """Run the default attack in every setting first, and the slower peers afterwards."""
    surrogate_specs = arguments.surrogate or SURROGATES
    transfer_directory = arguments.cache / keys.compute_digest(surrogate_specs, arguments.transfer)
    advhub.register_component(
        "attacks", "cached-transfer", lambda: CachedTransfer(transfer_directory, arguments.transfer)
    )
    arguments.cache.mkdir(parents=True, exist_ok=True)
    surrogates = [advhub.load_model(spec, device=arguments.device) for spec in surrogate_specs]
    victims = {spec: advhub.load_model(spec, device=arguments.device) for spec in arguments.victim or VICTIMS}
    photos = load_photos(arguments.data, arguments.labels, arguments.start, arguments.count)
    settings = arguments.setting or list(SETTINGS)
    rows = list(itertools.product(settings, arguments.attack or [DEFAULT_ATTACK]))
    if not arguments.attack:
        rows += [(setting, name) for setting in settings for name in PEERS[setting]]
    context = ExecutionContext(max_batch_size=arguments.batch_size, precision=arguments.precision)
    offsets = range(0, len(photos[0]), arguments.block_size)
    for (setting, name), spec, offset in itertools.product(rows, victims, offsets):
        block = tuple(tensor[offset : offset + arguments.block_size] for tensor in photos)
        start = arguments.start + offset
        columns = {"setting": setting, "victim": spec, "attack": name, "transfer": arguments.transfer}
        if not name.startswith(DEFAULT_ATTACK):
            columns["transfer"] = "none"
        path = arguments.cache / f"{keys.compute_digest(columns, surrogate_specs, start, len(block[0]))}.csv"
        if path.exists():
            continue
        start_time = time.perf_counter()
        records = attack_block(name, setting, victims[spec], surrogates, block, replace(context, seed=start))
        records.assign(photo=records.photo + start, **columns).to_csv(path, index=False)
        print(
            f"{setting}, {spec}, {name}, from photo {start}: {records.success.sum()}/{len(records)} fooled, "
            f"{records.queries.mean():.1f} queries, {time.perf_counter() - start_time:.0f} s",
            flush=True,
        )
    print_summary(arguments)


def print_summary(arguments: argparse.Namespace) -> None:
    """Print each attack on its own photos, beside the default's mean on those of them that it has too."""
    records = pd.concat(map(pd.read_csv, arguments.cache.glob("*.csv")))
    records = records.drop_duplicates(["setting", "victim", "attack", "transfer", "photo"])
    print_table_header(
        *("Setting", "Victim", "Attack", "Transfer attack", "Fooled", "At the first query"),
        *("Mean queries", "Median", "Default's mean"),
    )
    for (setting, victim), victim_rows in records.groupby(["setting", "victim"]):
        is_default = (victim_rows.attack == DEFAULT_ATTACK) & (victim_rows.transfer == arguments.transfer)
        default = victim_rows[is_default]
        for (name, transfer), rows in victim_rows.groupby(["attack", "transfer"]):
            print_row(
                *(setting, victim, name, transfer),
                f"{rows.success.sum()}/{len(rows)}",
                (rows.success & (rows.queries == 1)).sum(),
                f"{rows.queries.mean():.1f}",
                f"{rows.queries.median():g}",
                f"{default[default.photo.isin(rows.photo)].queries.mean():.1f}",
            )


class CountingNetwork(nn.Module):
    """Counts a network's images and CPU seconds. The counts are the class's, as advhub copies the module."""

    image_count = 0
    seconds = 0.0

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        CountingNetwork.image_count += len(x)
        start_time = time.process_time()
        logits = self.network(x)
        CountingNetwork.seconds += time.process_time() - start_time
        return logits


def list_square_attacks(
    network: CountingNetwork, x: Tensor, y: Tensor, eps: float, max_queries: int
) -> dict[str, Callable[[], Tensor]]:
    """Return each library's Square with its own defaults. Each function returns the mask of successes."""
    import torchattacks
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    def run_advhub() -> Tensor:
        settings = {"attacks": "square", "eps": eps, "max_queries": max_queries, "progress": False}
        return torch.tensor(advhub.audit_blackbox(network, (x, y), **settings).records.success.to_numpy())

    def run_advhub_attack() -> Tensor:
        problem = AttackProblem.from_inputs(network, x, y, create_threat_model("linf", eps))
        oracle = QueryOracle(problem, max_queries, Access(), is_quantized=True)
        result = advhub.attack("query-square").run_queries(problem, QueryProblem(oracle), ExecutionContext())
        return network.network(result.x_adv).argmax(1) != y

    def run_torchattacks() -> Tensor:
        attack = torchattacks.Square(network, eps=eps, n_queries=max_queries, n_restarts=1)
        return network.network(attack(x, y)).argmax(1) != y

    def run_art() -> Tensor:
        class_count = network.network(x[:1]).shape[1]
        classifier = PyTorchClassifier(
            network, nn.CrossEntropyLoss(), x.shape[1:], class_count, clip_values=(0, 1)
        )
        attack = SquareAttack(classifier, eps=eps, max_iter=max_queries, nb_restarts=1, verbose=False)
        x_adv = attack.generate(x.numpy(), np.eye(class_count)[y])
        return network.network(torch.from_numpy(x_adv)).argmax(1) != y

    return {
        "advhub, a whole run": run_advhub,
        "advhub, the attack alone": run_advhub_attack,
        "torchattacks": run_torchattacks,
        "ART": run_art,
    }


@torch.no_grad()
def compare_squares(arguments: argparse.Namespace) -> None:
    """Count the queries inside the victim. A whole run adds checks, scoring and tables, which no peer has."""
    if arguments.data:
        network = NormalizedNetwork((arguments.victim or VICTIMS)[0].removeprefix("timm:"))
        x, y, _ = load_photos(arguments.data, arguments.labels, arguments.start, arguments.count)
        eps = 13 / 255
    else:
        import fashion

        with torch.enable_grad():
            network = fashion.trained("plain")
        x, y = (tensor[: arguments.count] for tensor in fashion.load("t10k"))
        eps = 26 / 255
    is_correct = network(x).argmax(1) == y
    counter = CountingNetwork(network)
    attacks = list_square_attacks(counter, x[is_correct], y[is_correct], eps, arguments.max_queries)
    advhub.audit_blackbox(network, (x[:2], y[:2]), eps=eps, max_queries=1, progress=False)  # its imports
    print_environment("torch", "torchattacks", "adversarial-robustness-toolbox")
    rows = []
    for _, (name, run_attack) in itertools.product(range(SQUARE_REPEATS), attacks.items()):
        CountingNetwork.image_count = 0
        CountingNetwork.seconds = 0.0
        start_time = time.process_time()
        is_success = run_attack()
        seconds = time.process_time() - start_time
        mean_queries = CountingNetwork.image_count / len(is_success)
        rows.append((name, int(is_success.sum()), mean_queries, seconds, CountingNetwork.seconds))
    print_table_header(
        "Library", f"Fooled of {len(is_success)}", "Mean queries", "CPU seconds", "In the victim"
    )
    for name, values in pd.DataFrame(rows).groupby(0, sort=False).median().iterrows():
        print_row(name, *(f"{value:.3g}" for value in values))


def main() -> None:
    commands = {"table": run_table, "summary": print_summary, "square": compare_squares}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--labels")
    parser.add_argument("--victim", action="append")
    parser.add_argument("--surrogate", action="append")
    parser.add_argument("--transfer", default="auto-transfer", help="makes auto-blackbox's first query")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="float32", help="of the surrogates; victims use float32")
    parser.add_argument("--batch-size", type=int, help="images in one forward pass")
    parser.add_argument("--block-size", type=int, default=100, help="photos that are attacked together")
    parser.add_argument("--setting", choices=SETTINGS, action="append")
    parser.add_argument("--attack", action="append")
    parser.add_argument("--start", type=int, default=100)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--max-queries", type=int, default=1000, help="for the command square")
    parser.add_argument("--cache", type=Path, default=Path("runs/blackbox-benchmark"))
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
