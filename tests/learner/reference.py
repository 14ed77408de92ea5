"""polyGRPO in plain Transformers, a response at a time. It shares no code with the package."""

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def distributions(model, prompt, response, temperature, allowed=None):
    """`allowed` is [response, vocabulary]."""
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    return (logits.float() / temperature).log_softmax(-1)


def allowed_for(sample, masks):
    if sample.mask_states is None:
        return None
    return torch.stack([torch.tensor(masks.allowed(state)) for state in sample.mask_states])


def logprobs(model, prompt, response, temperature, allowed=None):
    return distributions(model, prompt, response, temperature, allowed)[range(len(response)), list(response)]


def token_losses(new, old, start, sample, method):
    if method.objective == "sft":
        return -new
    if method.objective == "gspo":
        ratio = (new - old).mean().exp().detach() * (new - new.detach()).exp()  # arXiv 2507.18071, GSPO-token
    else:
        ratio = (new - old).exp()
    bounded = ratio.clamp(1 - method.clip, 1 + (method.clip if method.clip_high is None else method.clip_high))
    if method.objective == "cispo":  # arXiv 2506.13585
        surrogate = bounded.detach() * sample.advantage * new
    else:
        surrogate = torch.minimum(ratio * sample.advantage, bounded * sample.advantage)
    importance = (old - torch.tensor(sample.logprobs)).exp().clamp(max=method.importance_cap)
    kl = (start - new).exp() - (start - new) - 1
    return sample.weight * (method.beta * sample.kl_scale * kl - importance * surrogate)


def aggregate(losses, config):
    if config.method.aggregation == "response":
        return torch.stack([tokens.mean() for tokens in losses]).mean()
    if config.method.aggregation == "token":
        return torch.cat(losses).mean()
    return torch.cat(losses).sum() / (len(losses) * config.rollout.max_new_tokens)


def with_adapters(model, settings, adapters):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
    model = get_peft_model(model, lora)
    for name, parameter in trained(model).items():
        parameter.data.copy_(adapters[name])
    return model


def trained(model):
    named = model.named_parameters()
    return {name.removeprefix("base_model.model.").replace(".default", ""): p for name, p in named if p.requires_grad}


def train(policy, original, samples, config, steps, adapters=None, masks=None):
    model, frozen, settings = load(policy), load(original), config.train
    temperature = 1.0 if config.method.objective == "sft" else config.rollout.temperature
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    if settings.lora_rank:
        model = with_adapters(model, settings, adapters)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    adam = torch.optim.AdamW(groups, lr=settings.lr, betas=betas, eps=settings.adam_epsilon)

    def score(scorer, sample):
        return logprobs(
            scorer, sample.prompt.tolist(), sample.response.tolist(), temperature, allowed_for(sample, masks)
        )

    seen = {"logprobs": [], "gradients": [], "norms": [], "entropy": []}
    schedule = {
        "constant": lambda: torch.optim.lr_scheduler.ConstantLR(adam, 1.0),
        "linear": lambda: torch.optim.lr_scheduler.LinearLR(adam, 1.0, settings.final_lr_share, steps),
        "cosine": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(
            adam, steps, settings.lr * settings.final_lr_share
        ),
    }[settings.schedule]()
    for _ in range(steps):
        with torch.no_grad():
            old, start = ([score(scorer, sample) for sample in samples] for scorer in (model, frozen))
            every = [distributions(model, s.prompt, s.response, temperature, allowed_for(s, masks)) for s in samples]
        seen["logprobs"].append(torch.cat(old))
        seen["entropy"].append(sum(float(torch.special.entr(d.exp()).sum(1).mean()) for d in every) / len(samples))
        for update in range(settings.updates_per_step):
            share = [n for n, sample in enumerate(samples) if sample.group % settings.updates_per_step == update]
            losses = [
                token_losses(score(model, samples[n]), old[n], start[n], samples[n], config.method) for n in share
            ]
            adam.zero_grad()
            aggregate(losses, config).backward()
            seen["gradients"].append({name: p.grad.clone() for name, p in trained(model).items()})
            seen["norms"].append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)))
            adam.step()
        schedule.step()
    model = model.merge_and_unload() if settings.lora_rank else model
    return seen | {"changes": {name: p.detach() - before[name] for name, p in model.named_parameters()}}
