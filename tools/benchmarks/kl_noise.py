"""How much noise the thinned KL term adds to a real run's gradient, beside the noise of sampling the questions.

It takes a run's last rollouts and its export, and computes each group's two gradients in plain Transformers. Only a
fixed random part of each tensor is kept.
"""

import argparse
import math
from statistics import fmean

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from megatron_polygrpo.analysis.history import read_groups
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.launch.selftest_checks import replay_logprobs

KEPT = 4096  # elements of each tensor


def gradient(model: torch.nn.Module, loss: Tensor) -> Tensor:
    generator, parts = torch.Generator().manual_seed(0), []
    for grad in torch.autograd.grad(loss, list(model.parameters()), retain_graph=True):
        parts.append(grad.view(-1)[torch.randint(grad.numel(), (KEPT,), generator=generator)] * math.sqrt(grad.numel()))
    return torch.cat(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder)
    parser.add_argument("--steps", type=int, default=2, help="how many of the last steps' groups to use")
    args = parser.parse_args()
    config = apply_overrides(Config(), [str(args.run.config)])
    policy, start = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (args.run.export, config.model.path)
    )
    policy_parts, kl_parts, kls = [], [], []
    for path in list(args.run.rollout_files().values())[-args.steps :]:
        for rows in read_groups(path):
            new = [replay_logprobs(policy, row, config.rollout.temperature) for row in rows]
            with torch.no_grad():
                reference = [replay_logprobs(start, row, config.rollout.temperature) for row in rows]
            drifts = [theirs - ours for theirs, ours in zip(reference, new, strict=True)]
            kl = torch.stack([(drift.expm1() - drift).mean() for drift in drifts]).sum()
            gains = [row["advantage"] * ours.mean() for row, ours in zip(rows, new, strict=True)]
            policy_parts.append(gradient(policy, -torch.stack(gains).sum()))
            kl_parts.append(gradient(policy, kl))
            kls.append(kl.item() / len(rows))
    # Each group's KL gradient is kept with chance p and weighted by 1 / p, which adds (1 / p - 1) times its square.
    square = torch.stack(kl_parts).square().sum(1).mean()
    print(f"{len(kls)} groups, at a KL of {fmean(kls):.3f}")
    for beta, share in ((0.001, None), (0.004, None), (0.04, None), (0.04, 0.125)):
        config.method.beta, config.train.tied_keep = beta, share
        sampling = (torch.stack(policy_parts) + beta * torch.stack(kl_parts)).var(0).sum()
        added = beta**2 * (1 / config.kl_share - 1) * square / sampling
        print(f"beta {beta}, on {config.kl_share:.0%} of the groups: thinning adds {added:.2%} to sampling's variance")


if __name__ == "__main__":
    main()
