"""Repeats each case for each of a run's `seeds`, unless its attack is deterministic."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import AttackProblem, Iterative
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.prepare.model_pool import ModelPool
from advhub.models import Model
from advhub.runtime import ExecutionContext
from advhub.seeding import fork_seeded_rng, get_generator_states

_PROBE_IMAGE_COUNT = 3  # with fewer, choosing another image of the batch needs no random number


def _draws_random_numbers(
    attack: Iterative, case: EvaluationCase, model: Model, x: Tensor, y: Tensor
) -> bool:
    """Run `attack`, and return whether the state of any generator has advanced."""
    context = ExecutionContext()
    problem = AttackProblem.from_inputs(model, x, y, case.threat_model, targeted=case.targeted)
    with torch.inference_mode(False), torch.no_grad(), context.activate(), fork_seeded_rng("probe"):
        global_states = get_generator_states()
        state = attack.run_all_steps(problem, context)
        return (
            get_generator_states() != global_states
            or state.rng.bit_generator.state != np.random.default_rng(context.seed).bit_generator.state
            or not state.generator.get_state().equal(context.create_generator(state.x.device).get_state())
        )


def _is_deterministic(case: EvaluationCase, plan: EvaluationPlan, model_pool: ModelPool) -> bool:
    """Equal outputs for two seeds could be chance, so an attack must declare it or draw no random number."""
    sample_indices = plan.sample_indices[:_PROBE_IMAGE_COUNT]
    x = as_float(plan.images.read_pixels(sample_indices))
    source = model_pool.prepare_model(case.source, x)
    attack = case.attack
    if source.draw_count > 1:
        return False
    if getattr(getattr(attack, "function", attack), "is_deterministic", False):
        return True
    if type(attack) is not Iterative or attack.early_stop:  # only the step engine exposes its generators
        return False
    y = torch.as_tensor(plan.labels[sample_indices])
    probes = [(replace(attack, steps=1), len(x)), (attack, 1)]
    with suppress(Exception):  # the run itself reports an attack that fails
        for probe, count in probes:
            run_probe = partial(_draws_random_numbers, probe, case, source.model, x[:count], y[:count])
            if model_pool.oom_policy.run_with_oom_retry(run_probe, [source.model]):
                return False
        return True
    return False


def repeat_cases_for_seeds(
    cases: Sequence[EvaluationCase], seeds: Sequence[int], plan: EvaluationPlan, model_pool: ModelPool
) -> list[EvaluationCase]:
    """Give each case its seeds.

    Args:
        cases: The cases, without seeds.
        seeds: The `seeds` setting. If it is empty, the cases are returned unchanged.
        plan: The plan so far, with its images and labels.
        model_pool: Builds the sources.

    Returns:
        One case for each seed; for a deterministic attack, one case with the first seed.
    """
    if not seeds:
        return list(cases)
    repeated_cases = []
    for case in cases:
        is_deterministic = len(seeds) > 1 and _is_deterministic(case, plan, model_pool)
        repeated_cases += [replace(case, seed=seed) for seed in (seeds[:1] if is_deterministic else seeds)]
    return repeated_cases
