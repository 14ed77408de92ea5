"""How much of a LoRA run's change in log-probs its merged model keeps, on the run's last rollouts.

Each model runs in fp32, so only its weights count. The share is the slope against the base with `adapter/` in PEFT,
which is the model that the learner trains. The samplers hold the same weights as `hf/`.
"""

import argparse

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM

from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.launch.selftest_checks import replay_logprobs


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder)
    parser.add_argument("--steps", type=int, default=3, help="how many of the last steps' responses to use")
    args = parser.parse_args()
    rows = [row for path in list(args.run.rollout_files().values())[-args.steps :] for row in read_json_lines(path)]

    def logprobs(model: torch.nn.Module) -> Tensor:
        return torch.cat([replay_logprobs(model, row, temperature=1.0) for row in rows])

    base = AutoModelForCausalLM.from_pretrained(args.run.read_record()["settings"]["model.path"], dtype=torch.float32)
    before = logprobs(base)
    adapted = PeftModel.from_pretrained(base, args.run.adapter)
    trained = logprobs(adapted) - before
    nearest = adapted.merge_and_unload()
    for parameter in nearest.parameters():
        parameter.copy_(parameter.bfloat16())
    exported = AutoModelForCausalLM.from_pretrained(args.run.export, dtype=torch.float32)
    print(f"The adapter moves {len(trained):,} log-probs by {trained.abs().mean():.2g} on average.")
    for name, model in (("hf/", exported), ("Rounding to the nearest BF16 value", nearest)):
        change = logprobs(model) - before
        kept = change @ trained / (trained @ trained)
        print(f"{name} keeps {kept:.1%}, and is {(change - trained).abs().mean():.2g} from the adapter's.")


if __name__ == "__main__":
    main()
