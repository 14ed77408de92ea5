"""What verl's and TRL's settings are called here. It answers a refused key, and is docs/configuration.md's table."""

from typing import Any, NamedTuple

ENGINE = "actor_rollout_ref."  # verl's names for its actor, model and rollout begin with it, and the table's do not


class Equivalent(NamedTuple):
    """Several names in a cell are separated by spaces."""

    verl: str
    trl: str
    ours: str


EQUIVALENTS = [
    Equivalent(*row)
    for row in [
        ("model.path", "model_name_or_path", "`model.path`"),
        ("data.train_files", "dataset_name", "`data.train`"),
        ("data.val_files", "", "`data.validation`"),
        ("data.prompt_key", "", "`data.question_column`"),
        ("data.train_max_samples", "", "`data.limit`"),
        ("rollout.n", "num_generations", "`method.free` + `method.constrained`, whose sum is a group's size"),
        (
            "data.train_batch_size",
            "generation_batch_size",
            "`train.questions_per_step`, which counts questions, not responses",
        ),
        (
            "actor.ppo_mini_batch_size",
            "steps_per_generation gradient_accumulation_steps",
            "`train.updates_per_step`: the step's batch divided by an update's",
        ),
        (
            "actor.ppo_epochs",
            "num_iterations",
            "none; a response is used once, in one of `train.updates_per_step` updates",
        ),
        (
            "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu actor.use_dynamic_bsz",
            "per_device_train_batch_size",
            "`train.micro_batch_tokens`, since micro-batches are always packed",
        ),
        ("trainer.total_training_steps", "max_steps", "`train.steps`, which counts batches sampled, not updates"),
        ("trainer.total_epochs", "num_train_epochs", "`train.epochs`"),
        ("actor.optim.lr", "learning_rate", "`train.lr`"),
        (
            "actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio",
            "warmup_steps",
            "`train.warmup_steps`, in steps",
        ),
        ("actor.optim.lr_decay_style actor.optim.lr_scheduler_type", "lr_scheduler_type", "`train.schedule`"),
        ("actor.optim.weight_decay", "weight_decay", "`train.weight_decay`"),
        ("actor.optim.clip_grad actor.grad_clip", "max_grad_norm", "`train.max_grad_norm`"),
        ("actor.kl_loss_coef actor.use_kl_loss", "beta", "`method.beta`, where 0 turns the KL term off"),
        ("actor.clip_ratio actor.clip_ratio_low", "epsilon", "`method.clip`"),
        ("actor.clip_ratio_high", "epsilon_high", "`method.clip_high`"),
        ("actor.loss_agg_mode", "loss_type", "`method.aggregation`, or a variant such as `variants/dapo`"),
        ("actor.policy_loss.loss_mode", "importance_sampling_level", "`method.objective`"),
        ("algorithm.adv_estimator", "", "GRPO's advantages, or your own function in `method.advantages`"),
        ("algorithm.norm_adv_by_std_in_grpo", "scale_rewards", "`method.scale_advantages`"),
        ("algorithm.filter_groups.max_num_gen_batches", "", "`method.max_refills`"),
        ("", "mask_truncated_completions", "`method.mask_truncated`"),
        (
            "algorithm.rollout_correction.rollout_is_threshold",
            "vllm_importance_sampling_clip_max",
            "`method.importance_cap`",
        ),
        ("actor.entropy_coeff", "entropy_coef", "none; the loss has no entropy bonus"),
        (
            "reward.custom_reward_function.path reward.custom_reward_function.name",
            "reward_funcs",
            "`reward.custom`, as `file.py:function`",
        ),
        ("data.max_prompt_length", "", "`rollout.max_prompt_tokens`"),
        ("data.max_response_length", "max_completion_length", "`rollout.max_new_tokens`"),
        ("rollout.temperature", "temperature", "`rollout.temperature`; evaluation has `eval.temperature`"),
        (
            "rollout.top_p rollout.top_k",
            "top_p top_k",
            "none in training; evaluation has `eval.top_p` and `eval.top_k`",
        ),
        ("rollout.val_kwargs.n", "num_generations_eval", "`eval.samples`"),
        ("rollout.name", "use_vllm", "`rollout.backend`"),
        ("hybrid_engine", "vllm_mode", "`rollout.placement`, which is `shared` where they colocate"),
        ("rollout.tensor_model_parallel_size", "vllm_tensor_parallel_size", "`rollout.tp`"),
        ("rollout.gpu_memory_utilization", "vllm_gpu_memory_utilization", "`rollout.memory_fraction`"),
        ("rollout.max_num_seqs", "", "`rollout.concurrency`"),
        ("", "vllm_server_base_url", "`rollout.urls`"),
        ("actor.megatron.tensor_model_parallel_size", "", "`parallel.tp`"),
        ("actor.megatron.pipeline_model_parallel_size", "", "`parallel.pp`"),
        ("model.enable_gradient_checkpointing", "gradient_checkpointing", "`train.recompute`"),
        ("actor.megatron.dtype", "bf16", "`train.precision`"),
        ("model.lora_rank model.lora.rank", "lora_r", "`train.lora_rank`"),
        ("model.lora_alpha model.lora.alpha", "lora_alpha", "`train.lora_alpha`"),
        ("trainer.n_gpus_per_node", "", "`cluster.gpus_per_node`"),
        ("trainer.nnodes", "", "`polygrpo submit CONFIG --gpus N`, since the layout decides the nodes"),
        ("trainer.default_local_dir trainer.experiment_name", "output_dir run_name", "`run.dir`"),
        ("trainer.resume_mode", "resume_from_checkpoint", "none; the same command resumes"),
        ("trainer.save_freq", "save_steps", "`checkpoint.every`"),
        ("trainer.max_actor_ckpt_to_keep", "save_total_limit", "`checkpoint.keep`"),
        (
            "trainer.test_freq",
            "eval_steps",
            "`checkpoint.every` for `data.validation`, and `eval.every` for benchmarks",
        ),
        ("trainer.project_name trainer.logger", "report_to", "`run.wandb`; TensorBoard is always written"),
        ("data.seed", "seed", "`run.seed`"),
    ]
]


def equivalent(key: str, value: Any = None, shortened: bool = True) -> str | None:
    """The answer to one of their keys, or to a section of verl's that holds one. verl's may be `shortened` in front."""
    name = key.lstrip("+-").replace("-", "_").removeprefix(ENGINE)
    for row in EQUIVALENTS:
        if name in row.trl.split():
            return f"For TRL's {name}, ours is: {row.ours}."
    for row in EQUIVALENTS:
        if any(theirs == name or (shortened and theirs.endswith(f".{name}")) for theirs in row.verl.split()):
            return f"For verl's {name}, ours is: {row.ours}."
    inside = value.items() if isinstance(value, dict) else ()
    return next(filter(None, (equivalent(f"{key}.{part}", item, shortened) for part, item in inside)), None)
