"""Every setting, its type and its default. docs/configuration.md is generated from this file."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from enum import Flag, auto
from typing import Any

from megatron_polygrpo.base.styles import STYLES

PRIVATE = ("cluster.setup", "cluster.directives")  # they often export a token


class Fixed(Flag):
    """What a setting must stay the same throughout, because it affects the results."""

    NOWHERE = 0
    RUN = auto()  # it decides which questions a step asks, or what the step optimises
    STUDY = auto()  # with another value, a study's later runs would not match its earlier ones
    EVALUATION = auto()  # it decides an evaluation's responses or their grades
    TRAINING = RUN | STUDY
    ALWAYS = RUN | STUDY | EVALUATION


def setting(
    default: Any,
    doc: str,
    *,
    choices: tuple[str, ...] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    fixed: Fixed | None = None,
) -> Any:
    """`fixed` replaces the section's mark."""
    limits = {"doc": doc, "choices": choices, "at_least": at_least, "above": above, "at_most": at_most}
    metadata = {**limits, "fixed": fixed}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ModelConfig:
    """The starting model."""

    fixed = Fixed.STUDY
    path: str = setting(
        "", "A Hugging Face folder or id, a PEFT adapter, or a checkpoint. docs/models.md lists the families."
    )
    revision: str | None = setting(None, "The Hub revision. A resumed run keeps the one it began with.")


@dataclass
class DataConfig:
    """The training problems."""

    fixed = Fixed.STUDY
    train: list[str] = setting([], "Files, folders, globs or Hub ids (`owner/name:config:split`); one or a list.")
    question_column: str | None = setting(None, "The question's column, where it has no usual name.")
    answer_column: str | None = setting(None, "The answer's column, where it has no usual name.")
    language_column: str | None = setting(None, "The column of the question's language, where it has no usual name.")
    context_column: str | None = setting(None, "A column that goes before the question, where it has no usual name.")
    id_column: str | None = setting(None, "The column that a problem's translations share, where it has no usual name.")
    response_column: str | None = setting(
        None, "The worked responses that `variants/sft` trains on. Rows that have none are left out."
    )
    decimal_mark: str = setting(
        "auto",
        "The decimal mark of an ambiguous gold answer such as 1.250. At `auto` the file's other answers decide.",
        choices=("auto", "point", "comma"),
    )
    choice_answer: str = setting(
        "auto",
        "How a multiple-choice answer is given: its label, its text or its index. At `auto` the file's rows decide.",
        choices=("auto", "label", "text", "from-0", "from-1"),
    )
    unlabelled: bool = setting(False, "Keep rows that have no answer. They earn no accuracy, and count in none.")
    limit: int | None = setting(None, "Train on a fixed random subset of this many problems.", at_least=1)
    validation: str | None = setting(
        None, "Held-out problems: a source like those above, or a share of them such as 0.05."
    )
    validation_limit: int | None = setting(
        None,
        "About the most problems to hold out, or to score from a validation file.",
        at_least=1,
        fixed=Fixed.TRAINING,
    )


@dataclass
class PromptConfig:
    """How a question is put to the model."""

    fixed = Fixed.ALWAYS
    style: str = setting(
        "paper",
        "The format that is asked for and rewarded: `[Thinking]` and `####`, or `<think>` and `\\boxed{}`.",
        choices=tuple(STYLES),
    )
    template: str | None = setting(
        None,
        "The user's turn, with `{question}` and `{instruction}` slots. Unset, it is the style's.",
    )
    instruction: Any = setting(
        "\n\nWrite your whole response in {language}.",
        "Fills `{instruction}`, except in a free response. `{language}` is the language's English name. "
        "A mapping has a text for each language and a `default`; a list has paraphrases to draw from.",
    )
    prefix: dict[str, str] = setting({}, "For each language, the first words of a response's thinking.")
    thinking: bool | None = setting(None, "`on` or `off`: the chat template's `enable_thinking`, as Qwen3 has.")
    system: str | None = setting(None, "The system turn. Unset, the model's chat template decides.")
    examples: list[dict[str, str]] = setting([], "Worked examples as earlier turns: `question` and `response`.")

    @property
    def user_turn(self) -> str:
        return STYLES[self.style].template if self.template is None else self.template

    @property
    def wordings(self) -> int:
        """How many paraphrases the instruction has."""
        return len(self.instruction) if isinstance(self.instruction, list) else 1


@dataclass
class MethodConfig:
    """A group's languages, and the loss."""

    fixed = Fixed.TRAINING
    free: int = setting(1, "Responses in a group with no language instruction.", at_least=0)
    constrained: int = setting(4, "Responses in a group that are told a language.", at_least=0)
    languages: list[str] = setting(
        ["en", "de", "fr", "es", "ru", "zh", "ja", "th", "bn", "sw"],
        "The languages drawn from. `question` stands for the question's own.",
    )
    script_constrained: bool = setting(
        False, "A response that is told a language can use [only its script](your-own-method.md#script-constraints)."
    )
    adaptive: bool = setting(False, "A bandit chooses among the languages, by their recent mean advantage.")
    language_floor: float = setting(0.3, "The share of the bandit's draw that stays uniform.", above=0, at_most=1)
    objective: str = setting(
        "grpo",
        "The ratio is per token, per sequence, or a clipped weight on each token's log-prob. "
        "`sft` is [supervised training](your-own-method.md#supervised-training).",
        choices=("grpo", "gspo", "cispo", "sft"),
    )
    clip: float = setting(0.2, "The ratio is clipped to 1 ± this.", above=0)
    clip_high: float | None = setting(None, "The ratio's upper bound is 1 + this. Unset, it is `method.clip`.", above=0)
    aggregation: str = setting(
        "response",
        "The loss is a mean over each response and then over responses; a mean over all tokens; or "
        "their sum over responses x `rollout.max_new_tokens`.",
        choices=("response", "token", "constant"),
    )
    scale_advantages: bool = setting(True, "Divide the advantages by their group's standard deviation.")
    advantages: str | None = setting(
        None,
        "A `file.py:function` that gives [a whole step's advantages](your-own-method.md#advantages).",
        fixed=Fixed.STUDY,
    )
    mask_truncated: bool = setting(False, "A response that was cut off counts in its group's mean, but has no loss.")
    max_refills: int = setting(
        0,
        "Dynamic sampling: draw up to this many more batches, to fill a step with groups of mixed accuracy.",
        at_least=0,
    )
    beta: float = setting(0.001, "The weight of the KL to the starting model. At 0 none is loaded.", at_least=0)
    importance_cap: float = setting(
        2.0,
        "The cap on a token's importance weight: its probability under the learner over that under the sampler.",
        at_least=1,
    )

    @property
    def group_size(self) -> int:
        return self.free + self.constrained

    @property
    def is_supervised(self) -> bool:
        return self.objective == "sft"


@dataclass
class RewardConfig:
    """What a response earns."""

    fixed = Fixed.TRAINING
    accuracy: float = setting(1.0, "The reward for a right final answer.")
    format: float = setting(1.0, "The reward for thinking and then an answer, as `prompt.style` asks.")
    min_thinking: int = setting(100, "The fewest characters of thinking.", at_least=0, fixed=Fixed.ALWAYS)
    language: float = setting(0.0, "The reward for writing in the language asked for.")
    overlong: float = setting(0.0, "The penalty for a response of `rollout.max_new_tokens`.", at_least=0)
    overlong_share: float = setting(
        0.2, "That penalty rises from 0 over this last share of the limit.", above=0, at_most=1
    )
    detector: str | None = setting(None, "A fastText language-identification model: a path or a Hub id. Unset, CLD2.")
    custom: list[str] = setting([], "Further rewards, each `module:function` or `file.py:function`.", fixed=Fixed.STUDY)
    group: list[str] = setting(
        [],
        "Further rewards that see [a question's responses together](your-own-method.md#a-reward-for-a-group).",
        fixed=Fixed.STUDY,
    )
    timeout_seconds: float = setting(
        120.0,
        "A reward or advantage function that takes longer on one call stops the run.",
        above=0,
        fixed=Fixed.NOWHERE,
    )


@dataclass
class TrainConfig:
    """The schedule, the optimizer and the precision."""

    fixed = Fixed.STUDY
    steps: int | None = setting(
        None, "Steps in all. Of this and `train.epochs`, the one given later decides.", at_least=1
    )
    epochs: int = setting(1, "Passes over the data.", at_least=1)
    questions_per_step: int = setting(256, "Groups sampled in a step.", at_least=1, fixed=Fixed.TRAINING)
    updates_per_step: int = setting(
        1, "Optimizer updates a step, each on its own share of the groups.", at_least=1, fixed=Fixed.TRAINING
    )
    lr: float = setting(1e-6, "AdamW's learning rate, at its peak.", above=0)
    warmup_steps: int = setting(0, "Steps over which the rate rises from 0.", at_least=0)
    schedule: str = setting(
        "constant", "How the rate falls from the warm-up's end to the run's.", choices=("constant", "linear", "cosine")
    )
    final_lr_share: float = setting(
        0.0, "The share of `train.lr` that a schedule falls towards.", at_least=0, at_most=1
    )
    lora_rank: int = setting(
        0, "Above 0, only LoRA adapters of this rank are trained.", at_least=0, fixed=Fixed.TRAINING
    )
    lora_alpha: float = setting(
        32.0, "An adapter's output is scaled by this over its rank.", above=0, fixed=Fixed.TRAINING
    )
    adam_beta1: float = setting(0.9, "AdamW's first beta.", at_least=0, at_most=0.999999)
    adam_beta2: float = setting(0.999, "AdamW's second beta.", at_least=0, at_most=0.999999)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = setting(0.01, "Decay on matrices; norms and biases have none.", at_least=0)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm.", above=0)
    precision: str = setting(
        "auto",
        "`auto` is bf16 on a GPU and fp32 on a CPU.",
        choices=("auto", "fp32", "bf16", "fp8"),
        fixed=Fixed.STUDY | Fixed.EVALUATION,
    )
    fp8_recipe: str = setting("tensorwise", "Transformer Engine's scaling.", choices=("tensorwise", "blockwise"))
    micro_batch_tokens: int = setting(
        8192, "The most tokens in a packed micro-batch. A shared prefix counts once.", at_least=16, fixed=Fixed.NOWHERE
    )
    recompute: bool = setting(False, "Recompute each layer's activations in the backward pass.", fixed=Fixed.NOWHERE)
    tied_keep: float | None = setting(
        None,
        "The share of groups from which [the KL term is estimated](method.md#tied-groups). Other tied groups are "
        "skipped. At 1 the term is exact. Unset, it is 125 x `method.beta`, from 1/8 to 1.",
        above=0,
        at_most=1,
    )
    max_sampler_gap: float | None = setting(
        None,
        "Stop, before updating, if the learner's and the sampler's log-probs differ by more than this on average. "
        "Unset, [the precision decides](gpu.md#the-sampler-gap).",
        above=0,
        fixed=Fixed.NOWHERE,
    )
    max_tied_steps: int = setting(
        20, "Stop after this many steps in a row with every group tied.", at_least=1, fixed=Fixed.NOWHERE
    )
    max_skipped_steps: int = setting(
        3, "Stop after this many steps in a row with a non-finite gradient.", at_least=1, fixed=Fixed.NOWHERE
    )

    @property
    def dtype(self) -> str:
        """Of the weights. FP8 is a way to multiply BF16 weights."""
        return "float32" if self.precision == "fp32" else "bfloat16"


@dataclass
class ParallelConfig:
    """The learner's layout."""

    tp: int = setting(1, "Tensor-parallel ranks, with sequence parallelism.", at_least=1)
    pp: int = setting(1, "Pipeline stages.", at_least=1)
    dp: int = setting(1, "Data-parallel replicas, which share out the optimizer's state.", at_least=1)
    stage_layers: list[int] = setting([], "Layers in each stage. Unset, they are as even as they can be.")

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}"


@dataclass
class RolloutConfig:
    """Sampling, and the samplers."""

    backend: str = setting(
        "auto",
        "`auto` is SGLang where it is installed or named.",
        choices=("auto", "embedded", "sglang"),
        fixed=Fixed.EVALUATION,
    )
    temperature: float = setting(
        1.0, "The sampling temperature. The learner uses it too.", at_least=0.01, fixed=Fixed.TRAINING
    )
    max_new_tokens: int = setting(
        2048, "A longer response is cut, and graded as it stands.", at_least=1, fixed=Fixed.STUDY
    )
    max_prompt_tokens: int = setting(
        2048, "The longest prompt allowed, chat template included.", at_least=1, fixed=Fixed.STUDY
    )
    concurrency: int | None = setting(
        None,
        "Responses that one sampler writes at once. Unset, it is a GPU sampler's share of a step, from 640 to 1,280; "
        "64 on a CPU; and 16 for an endpoint.",
        at_least=1,
    )
    replicas: int | None = setting(
        None, "SGLang servers to start. Unset, they fill shared GPUs; else it is 1.", at_least=1
    )
    tp: int = setting(1, "Tensor-parallel ranks in each server.", at_least=1)
    placement: str = setting(
        "auto",
        "Whether servers take turns on the learner's GPUs. `auto` is `shared` on GPUs and `separate` on a CPU.",
        choices=("auto", "shared", "separate"),
    )
    transport: str = setting(
        "auto",
        "How weights reach the servers. `auto` is `ipc` on shared GPUs and otherwise `group`.",
        choices=("auto", "group", "folder", "ipc"),
    )
    bucket_mib: int | None = setting(
        None,
        "Weights travel in buckets of this size, or of one tensor. Unset, as large as the plan has room for.",
        at_least=1,
    )
    memory_fraction: float | None = setting(
        None, "A server's share of its GPU for weights and cache. Unset, what the learner leaves.", above=0, at_most=1
    )
    python: str | None = setting(
        None, "The Python of SGLang's environment. Unset, the one that `tools/env --gpu` installs, or else this one."
    )
    server_args: list[str] = setting([], "Further arguments for each server.")
    urls: list[str] = setting([], "Attach to these running servers and start none.")
    startup_seconds: float = setting(1800.0, "How long a server may take to start.", above=0)
    stall_seconds: float = setting(
        600.0, "A server that neither answers nor generates for this long has hung.", above=0
    )
    max_staleness: int = setting(
        0,
        "At 1, the next step is sampled while this one is learned, by weights one step old.",
        at_least=0,
        at_most=1,
        fixed=Fixed.STUDY,
    )
    carry_over: float = setting(
        0.0,
        "The share of groups that may [finish in a later step](method.md#carrying-groups-over). "
        "At 0 a step waits for all.",
        at_least=0,
        at_most=0.5,
        fixed=Fixed.STUDY,
    )
    max_restarts: int = setting(3, "How often one step may restart its samplers.", at_least=0)


@dataclass
class EvalConfig:
    """Benchmarks, and how they are sampled."""

    fixed = Fixed.STUDY
    benchmarks: list[str] = setting(["mgsm"], "Each a benchmark's name, or `name=source` for a local copy or a Hub id.")
    languages: list[str] = setting([], "Only the questions in these languages. Unset, all.")
    limit: int | None = setting(None, "Only this many problems of each benchmark, in every language.", at_least=1)
    samples: int = setting(
        1,
        "Responses to each question. Above 1 it needs a temperature.",
        at_least=1,
        fixed=Fixed.STUDY | Fixed.EVALUATION,
    )
    temperature: float = setting(0.0, "At 0 decoding is greedy.", at_least=0, fixed=Fixed.STUDY | Fixed.EVALUATION)
    top_p: float = setting(
        1.0,
        "Sample from the likeliest tokens that hold this much.",
        above=0,
        at_most=1,
        fixed=Fixed.STUDY | Fixed.EVALUATION,
    )
    top_k: int | None = setting(
        None, "Sample from at most this many tokens.", at_least=1, fixed=Fixed.STUDY | Fixed.EVALUATION
    )
    max_new_tokens: int = setting(
        4096, "A longer response is cut, and graded as it stands.", at_least=1, fixed=Fixed.STUDY | Fixed.EVALUATION
    )
    high_resource: list[str] = setting(
        [*("ar", "ca", "cs", "da", "de", "el", "en", "es", "fa", "fi", "fr", "he", "hi", "hu", "id", "it")]
        + [*("ja", "ko", "ms", "nb", "nl", "no", "pl", "pt", "ro", "ru", "sv", "tr", "uk", "vi", "zh")],
        "The languages of the `high-resource` mean. All others are `low-resource`.",
        fixed=Fixed.NOWHERE,
    )
    every: int | None = setting(None, "Training also evaluates every this many steps, on its own samplers.", at_least=1)
    served_model: str | None = setting(
        None,
        "The model's name at an OpenAI-compatible endpoint. Unset, the only one that it lists.",
        fixed=Fixed.NOWHERE,
    )
    request: dict[str, Any] = setting(
        {}, "Further fields for each request to an endpoint. A field that is `null` is left out.", fixed=Fixed.NOWHERE
    )
    retries: int = setting(
        12,
        "How often a request to an endpoint is repeated after a rate limit or a fault.",
        at_least=0,
        fixed=Fixed.NOWHERE,
    )


@dataclass
class ClusterConfig:
    """The Slurm job, and the machines that it gets."""

    account: str | None = setting(None, "Slurm's account.")
    partition: str | None = setting(None, "Slurm's partition.")
    time: str = setting("04:00:00", "The time limit of one job. The run requeues itself until it is done.")
    gpus_per_node: int = setting(8, "GPUs in a node. At 0 the job runs on CPUs.", at_least=0)
    gpu: str = setting("h100", "The card, for the plan.", choices=("h100", "h200", "b200", "a100", "a100-40", "l40s"))
    gpu_type: str | None = setting(None, "Slurm's name for the card, where the partition has several kinds.")
    nodes: int | None = setting(None, "Nodes of a job on CPUs. On GPUs the layout decides.", at_least=1)
    cpus_per_slot: int = setting(8, "CPU cores for each GPU, or for each process of a job on CPUs.", at_least=1)
    node_memory_gib: int | None = setting(None, "A node's memory. A plan that needs more is refused.", at_least=1)
    array_limit: int | None = setting(
        4, "How many of a study's or a sweep's jobs run at once. At `null`, any number.", at_least=1
    )
    directives: list[str] = setting([], "Further sbatch options, such as `--qos=high`.")
    setup: list[str] = setting(
        [], "Shell commands that the job runs first, such as `module load cuda`. Only the job's script holds them."
    )
    container: str | None = setting(None, "An image to run in. Unset, the job uses the environment that submits it.")
    runtime: str = setting("pyxis", "What runs the image.", choices=("pyxis", "apptainer"))
    mounts: list[str] = setting([], "Folders for the container, beside those of the run, the model and the data.")


@dataclass
class CheckpointConfig:
    """When the run is saved."""

    every: int = setting(
        20, "Steps between checkpoints. Validation runs at each. The last step is always saved.", at_least=1
    )
    keep: int = setting(2, "How many of the newest checkpoints stay.", at_least=1)


@dataclass
class RunConfig:
    """The run's folder, seed and device."""

    dir: str = setting("", "The run's folder. Unset, it is `runs/` and the config's name.")
    seed: int = setting(
        0,
        "Decides the order of questions, the languages and the samples.",
        at_least=0,
        fixed=Fixed.RUN | Fixed.EVALUATION,
    )
    wandb: str | None = setting(None, "Also log to this Weights & Biases project. It needs the `wandb` extra.")
    allow_changes: list[str] = setting(
        [], "Reward settings, `method.advantages` or `data.train`, which this resume may change, as after fixing a bug."
    )
    stall_seconds: float = setting(120.0, "A learner rank that shows no life for this long ends the run.", at_least=1)
    device: str = setting("auto", "`auto` is `cuda` where there is a GPU.", choices=("auto", "cpu", "cuda"))


@dataclass
class Config:
    """All settings, by section."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    method: MethodConfig = field(default_factory=MethodConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)

    @property
    def responses_per_step(self) -> int:
        return self.train.questions_per_step * self.method.group_size

    @property
    def needs_sampler(self) -> bool:
        return not self.method.is_supervised or bool(self.data.validation or self.eval.every)

    @property
    def hooks(self) -> list[str]:
        """Every function of the user's that a run calls."""
        return [*self.reward.custom, *self.reward.group, *filter(None, [self.method.advantages])]

    @property
    def kl_share(self) -> float:
        """The noise of thinning grows with beta squared, so a heavier KL term is thinned less."""
        return self.train.tied_keep or min(max(125 * self.method.beta, 0.125), 1.0)


def settings(config: Config) -> Iterator[tuple[str, Field, Any]]:
    """Each setting's key, definition and value."""
    for name, section in vars(config).items():
        for spec in fields(section):
            yield f"{name}.{spec.name}", spec, getattr(section, spec.name)


def setting_values(config: Config) -> dict[str, Any]:
    return {key: value for key, _, value in settings(config)}


def storable_settings(config: Config) -> dict[str, Any]:
    """What may be written to a run's records, or sent anywhere."""
    return {key: value for key, value in setting_values(config).items() if key not in PRIVATE}


def nested(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By section, as in a config file."""
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections


def fixed_settings(config: Config, throughout: Fixed) -> dict[str, Any]:
    """The values that must stay the same throughout a run, a study or an evaluation."""
    values = {}
    for key, spec, value in settings(config):
        mark = spec.metadata["fixed"]
        if mark is None:
            mark = getattr(getattr(config, key.partition(".")[0]), "fixed", Fixed.NOWHERE)
        if throughout in mark:
            values[key] = value
    return values
