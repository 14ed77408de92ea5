import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_polygrpo.analysis.study import plan_study
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from megatron_polygrpo.config.reading import apply_overrides, as_overrides, dump_config, load_config, words_of
from megatron_polygrpo.config.recipes import recipe_names
from megatron_polygrpo.config.settings import Config, setting_values
from tests import tiny


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "train.stpes is not a setting. Did you mean train.steps"),
        ("train=3", "train is not a setting"),
        ("train.steps=many", "train.steps: .*many"),
        ("train.steps=2.5", "train.steps"),
        ("train.steps=0", "train.steps=0 must be at least 1"),
        ("train.lr=nan", "train.lr=nan must be a finite"),
        ("train.lr=null", "train.lr"),
        ("train.lr=1,5e-6", "train.lr"),
        ("train.precision=fp16", "must be one of: auto, fp32"),
        ("train.recompute=maybe", "train.recompute"),
        ("train.updates_per_step=3", "must divide"),
        ("method.languages=[en,klingonese]", "method.languages: .*klingonese"),
        ("method.languages=[en,English]", "twice"),
        ("method.languages=[en", "cannot be read"),
        ("method.languages=[[en]]", "method.languages"),
        ("parallel.stage_layers=[a]", "parallel.stage_layers"),
        ("method.constrained=0", "at least 2"),
        ("prompt.template=Solve it", "no {question} slot"),
        ("prompt.template={question}", "no {instruction} slot"),
        ("prompt.examples=[{question: a}]", "needs a question and a response"),
        ("rollout.server_args=[--api-key=abc]", "must hold no key"),
        ("method.language_floor=0.5", "no effect without method.adaptive"),
        ("train.tied_keep=0.5", "no effect with method.beta=0"),
        ("rollout.replicas=2", "no effect with rollout.backend=embedded"),
        ("cluster.mounts=/data", "no effect with cluster.container"),
        ("train.thin_reference=false", "no longer a setting. train.tied_keep=1"),
        ("nonesuch", "is not a file, a recipe or a key=value"),
    ],
)
def test_a_bad_setting_is_refused_by_name(override, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("parallel.tp=3", "parallel.tp=3 does not divide the model's 8 attention heads"),
        ("parallel.tp=8", "4 key-value heads"),
        ("parallel.pp=3", "exceeds the model's 2 layers"),
        ("parallel.stage_layers=[1,1]", "parallel.stage_layers"),
        ("rollout.max_new_tokens=5000", "context of 4096"),
    ],
)
def test_an_impossible_layout_is_refused_before_torch_loads(toy, tmp_path, setting, message):
    command = tiny.command("train", toy, f"run.dir={tmp_path / 'run'}", setting)
    result = subprocess.run([sys.executable, "-X", "importtime", *command[1:]], capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert " torch\n" not in result.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", [name for name in recipe_names() if name not in ("defaults", "paper")])
def test_every_recipe_and_variant_loads(name):
    config = load_config("smollm2-135m", [name, "train.updates_per_step=2"])
    assert config.method.group_size == (1 if config.method.is_supervised else 5)


def test_later_configs_and_overrides_win(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "extends: quickstart\ntrain: {lr: 1e-4, steps: 2, updates_per_step: 2}\nparallel:\n"
    )
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfextends: [base.yaml, variants/gspo]\r\ntrain.steps: 3\r\n")
    config = load_config(str(tmp_path / "mine.yaml"), ["data.train=a.jsonl", "run.seed=4", "method.languages=[no,de]"])
    assert (config.train.lr, config.train.steps, config.method.objective) == (1e-4, 3, "gspo")
    assert (config.data.train, config.method.languages, config.run.dir) == (["a.jsonl"], ["no", "de"], "runs/mine")


def tenfold(repeat):
    texts = {f"k{n}": repeat(f"${{prompt.instruction.k{n + 1}}}") for n in range(9)}
    return json.dumps({"prompt": {"instruction": texts | {"k9": "x"}}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n\tsteps: 3\n", "line 2"),
        ("train: {steps: 3}\ntrain: {lr: 1}\n", "duplicate key"),
        ("- a\n", "not a list"),
        ("train:\n  lr:\n", "train.lr cannot be empty"),
        ("extends: bad.yaml\n", "extends itself"),
        ("run: {dir: '${oc.env:NO_SUCH_VARIABLE}'}\n", "NO_SUCH_VARIABLE"),
        ("a: " + "[" * 5000 + "]" * 5000, "bad.yaml"),
        ("#" * 2**21, "over 1 MiB"),
        ("train: {steps: 3, epochs: 2}", "sets both train.steps and train.epochs"),
        ("run: {dir: '${run.wandb}', wandb: '${.dir}'}", "refers to itself"),
        (tenfold(lambda name: name * 10), "expand to over"),
        (tenfold(lambda name: [name] * 10), "expand to over"),
        (tenfold(lambda name: name * 1000), "over 200 interpolations"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config("quickstart", [str(tmp_path / "bad.yaml")])


@settings(max_examples=30)
@given(st.text("ab ${}\\'\"#:[],=\n0?é数", min_size=1, max_size=12))
def test_typed_text_stays_as_typed_through_a_saved_config_and_a_job(tmp_path_factory, text):
    config = apply_overrides(Config(), [f"prompt.system={text}"])
    assert config.prompt.system == text
    config.prompt.examples = [{"question": text, "response": "007"}]
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(dump_config(setting_values(config)))
    assert apply_overrides(Config(), [str(path)]) == config == apply_overrides(Config(), as_overrides(config))


def test_a_file_is_read_as_typed(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "extends: quickstart\ncluster: {time: 12:00:00, account: 0123, partition: 1_000, nodes: 010, gpu_type: ~}\n"
        "model: {revision: 1234e5}\nrun: {dir: 2027-01-04}\nmethod: {languages: [en, no]}\n"
        "train: {lr: 1e-5, recompute: yes, steps: 1_000}\nprompt: {system: 1.10}\n"
    )
    config = load_config(str(tmp_path / "c.yaml"))
    cluster, train = config.cluster, config.train
    assert (cluster.time, cluster.account, cluster.partition) == ("12:00:00", "0123", "1_000")
    assert (config.model.revision, config.run.dir, config.prompt.system) == ("1234e5", "2027-01-04", "1.10")
    assert (cluster.nodes, cluster.gpu_type, config.method.languages) == (10, None, ["en", "no"])
    assert (train.lr, train.recompute, train.steps) == (1e-5, True, 1000)


def test_a_file_that_cannot_be_read_is_named():
    with pytest.raises(UserError, match="/proc/self/mem cannot be read as a config"):
        load_config("/proc/self/mem")  # even root gets an error from it


def test_the_quickstart_on_other_data_is_the_recipe_for_word_problems(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: quickstart\ndata: {train: mine.csv}\n")
    expected = load_config("smollm2-135m", ["data.train=mine.csv", "run.dir=here"])
    assert load_config("quickstart", ["data.train=mine.csv", "run.dir=here"]) == expected
    assert load_config(str(tmp_path / "mine.yaml"), ["run.dir=here"]) == expected
    own = load_config("quickstart", ["train.steps=3"])
    assert own.data.validation.endswith("sums-held-out.jsonl") and own.prompt.prefix and own.train.steps == 3


@pytest.mark.parametrize("text", ["for_its_own_data: {train: {steps: 1}}", "data: {train: a}\nfor_its_own_data: 3"])
def test_settings_for_a_files_own_data_need_that_data(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match="must hold sections, and the file must set data.train"):
        load_config("quickstart", [str(tmp_path / "mine.yaml")])


def test_files_that_each_extend_another_ten_times_are_refused(tmp_path):
    for n in range(10):
        (tmp_path / f"{n}.yaml").write_text(json.dumps({"extends": [f"{n + 1}.yaml"] * 10 * (n < 9)}))
    with pytest.raises(UserError, match="0.yaml extends over 100 files"):
        load_config("quickstart", [str(tmp_path / "0.yaml")])


def test_interpolations_may_chain_in_any_order(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: {path: '${run.wandb}/m'}\nrun: {wandb: 'p${.seed}', seed: '${train.steps}'}\n"
        "eval: {languages: ['${method.languages[0]}']}\nmethod: {languages: ['${oc.select:cluster.account}']}\n"
        "cluster: {account: '${oc.env:NO_SUCH_VARIABLE,de}'}\nprompt: {system: '\\${x} ${run.seed}'}\n"
    )
    config = apply_overrides(Config(), [str(tmp_path / "c.yaml"), "train.steps=7"])
    assert (config.model.path, config.run.seed, config.eval.languages) == ("p7/m", 7, ["de"])
    assert config.prompt.system == "${x} 7"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["quickstart", "data.train=x", "train.epochs=3"], (None, 3)),
        (["quickstart", "train.epochs=1"], (None, 1)),
        (["qwen2.5-7b", "train.steps=9"], (9, 1)),
        (["qwen2.5-7b", "train.steps=9", "train.steps=null"], (None, 5)),
    ],
)
def test_of_steps_and_epochs_the_later_wins(given, expected):
    config = load_config(given[0], given[1:])
    assert (config.train.steps, config.train.epochs) == expected
    assert load_config("defaults", as_overrides(config)) == config


def test_a_later_switch_overrules_a_setting_also_in_a_job():
    config = load_config("quickstart", ["method.languages=[de,fr]", "variants/all-free"])
    assert load_config("defaults", as_overrides(config)) == config
    with pytest.raises(UserError, match="method.languages has no effect with method.constrained=0"):
        load_config("quickstart", ["variants/all-free", "method.languages=[de,fr]"])


@pytest.mark.parametrize("written", ["${oc.env:T}", '"${oc.env:T}"', "'${oc.env:T}'", "${oc.env:T,other}"])
def test_a_variable_in_a_jobs_setup_is_left_for_its_shell(tmp_path, monkeypatch, written):
    secret = "hf_ab $(c)'d"
    monkeypatch.setenv("T", secret)
    (tmp_path / "c.yaml").write_text(json.dumps({"cluster": {"setup": [f"export HF_TOKEN={written}"]}}))
    config = apply_overrides(load_config("quickstart", [str(tmp_path / "c.yaml")]), [])
    assert "hf_ab" not in repr(config)
    script = f"{config.cluster.setup[0]}; printenv HF_TOKEN"
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == f"{secret}\n"


def test_a_config_that_an_earlier_release_stored_keeps_its_meaning(tmp_path):
    (tmp_path / "old.yaml").write_text(
        "data: {version: 1}\nprompt: {version: 1}\nmethod: {languages: [pt-BR, question]}\n"
        "train: {steps: 9, epochs: 5, thin_reference: false, tied_keep: 0.125}\n"
    )
    config = apply_overrides(Config(), [str(tmp_path / "old.yaml")])
    assert (config.method.languages, config.train.steps, config.train.tied_keep) == (["pt", "question"], 9, 1)


def test_a_format_reward_that_nothing_could_earn_is_refused():
    with pytest.raises(UserError, match="Set prompt.style=paper, or reward.format=0"):
        load_config("qwen3-4b", ["prompt.thinking=off"])


def test_a_study_of_an_earlier_release_continues(tmp_path):
    def plan():
        return plan_study("qwen2.5-7b", [f"run.dir={tmp_path}", "train.steps=9"], ["polygrpo", "grpo-english"], 2)[0]

    study = plan()
    earlier = {"data.version": 2, "prompt.version": 2, "train.thin_reference": True, "train.epochs": 5}
    stored = {arm: values | earlier for arm, values in study.record["settings"].items()}
    (tmp_path / "study.json").write_text(json.dumps(study.record | {"settings": stored}))
    study.run("polygrpo", 0).export.mkdir(parents=True)
    plan().save()
    assert json.loads((tmp_path / "study.json").read_text())["settings"] == study.record["settings"]


def test_a_requests_fields_keep_their_types_from_a_file_an_override_and_a_job(tmp_path):
    text = "{temperature: null, effort: low, id: '7', p: 1e-5, kwargs: {a: 1, b: false}}"
    expected = {"temperature": None, "effort": "low", "id": "7", "p": 1e-5, "kwargs": {"a": 1, "b": False}}
    (tmp_path / "c.yaml").write_text(f"eval: {{request: {text}}}")
    config = apply_overrides(Config(), [str(tmp_path / "c.yaml")])
    assert config.eval.request == expected
    assert (
        config == apply_overrides(Config(), [f"eval.request={text}"]) == apply_overrides(Config(), as_overrides(config))
    )
    with pytest.raises(UserError, match="eval.request"):
        apply_overrides(Config(), ["eval.request=[1]"])


def test_a_dict_is_a_config(tmp_path):
    given = {"extends": "smollm2-135m", "data": {"train": tmp_path / "[a].csv"}, "train.lr": np.float32(0.5)}
    given |= {"method": {"languages": ("no", "de")}, "prompt": {"system": "${x}, 1", "prefix": {"de": "Also"}}}
    name, *extras = words_of(given | {"train": {"steps": None, "recompute": True}})
    config = load_config(name, extras)
    assert (config.data.train, config.method.languages) == ([str(tmp_path / "[a].csv")], ["no", "de"])
    assert (config.train.lr, config.train.steps, config.train.recompute) == (0.5, None, True)
    assert (config.prompt.system, config.prompt.prefix, config.run.dir) == (
        "${x}, 1",
        {"de": "Also"},
        "runs/smollm2-135m",
    )
    for bad, message in [({"train": {"step": 1}}, "mean train.steps"), ({"reward.custom": [len]}, "file.py:function")]:
        with pytest.raises(UserError, match=message):
            words_of(bad)


def test_trains_help_lists_every_recipe_and_variant(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    described = {line.split()[0] for line in capsys.readouterr().out.splitlines() if len(line.split()) > 2}
    assert set(recipe_names()) <= described
