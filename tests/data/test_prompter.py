"""What the model is shown, from the settings to the token ids."""

import os

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.languages import BENCHMARK_LANGUAGES
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.reading import as_overrides, load_config
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.grading.language_id import LanguageDetector
from megatron_polygrpo.models.random_model import CHAT, write_byte_tokenizer
from tests import tiny

NAMED = ["model.path=unused", "data.train=mine.jsonl"]


@pytest.fixture
def prompter(tmp_path):
    write_byte_tokenizer(tmp_path)

    def make(*settings, chat=CHAT):
        (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
        if chat:
            (tmp_path / "chat_template.jinja").write_text(chat)
        config = load_config("defaults", [*NAMED, *settings])
        assert load_config("defaults", as_overrides(config)).prompt == config.prompt  # as a job is told
        return Prompter(tmp_path, config.prompt, tiny.VOCAB)

    return make


def ask(prompter, *languages, seed=0):
    return prompter.prompts("How many?", languages, [seed] * len(languages))


@pytest.mark.parametrize(("style", "asked"), [("paper", "####"), ("r1", "\\boxed{}")])
def test_a_group_shares_its_prompt_up_to_the_instruction(prompter, style, asked):
    texts = [prompt.text for prompt in ask(prompter(f"prompt.style={style}"), None, "zh-Hant", "pt-BR")]
    assert os.path.commonprefix(texts).endswith("How many?") and asked in texts[0]
    assert "Traditional Chinese" in texts[1] and "Brazilian Portuguese" in texts[2]


def test_the_shipped_texts_are_in_their_languages():
    prompt = load_config("defaults", [*NAMED, "variants/native-instruction", "variants/forced-prefix"]).prompt
    detector = LanguageDetector()
    for code in BENCHMARK_LANGUAGES:
        found = detector.main_language(f"{prompt.instruction[code]} {prompt.prefix[code]}")
        assert found == code or {found, code} == {"id", "ms"}


def test_an_instruction_for_each_language(prompter):
    assert "auf Deutsch" in ask(prompter("variants/native-instruction"), "de")[0].text
    with pytest.raises(UserError, match="prompt.instruction has no text for yo"):
        ask(prompter("variants/native-instruction"), "de", "yo")
    assert "In Yoruba" in ask(prompter("prompt.instruction={de: ' Deutsch!', default: ' In {language}'}"), "yo")[0].text
    mine = prompter("prompt.instruction={German: ' Deutsch!', no: ' Norsk!'}")
    assert "Deutsch!" in ask(mine, "de")[0].text and "Norsk!" in ask(mine, "no")[0].text
    with pytest.raises(UserError, match="prompt.instruction has no text for fr"):
        ask(mine, "fr")
    assert "?Thai: only that<" in ask(prompter("prompt.instruction={language}: only that"), "th")[0].text


def test_each_response_gets_another_paraphrase(prompter):
    paraphrased = prompter("variants/paraphrase")
    groups = [[prompt.text for prompt in ask(paraphrased, None, *["en"] * 4, seed=seed)] for seed in range(20)]
    assert all(len(set(group)) == 5 for group in groups) and len({text for group in groups for text in group}) == 11
    longest = max(len(text) for group in groups for text in group) - len("<|im_start|><|im_end|><|im_start|>") + 3
    fits = [paraphrased.usable([Problem("How many?", "1")], ["en"], limit) for limit in (longest, longest - 1)]
    assert fits == [[0], []]


@pytest.mark.parametrize(
    ("style", "opening", "tag"), [("paper", "", "[Thinking]\n"), ("r1", "", "<think>\n"), ("r1", "<think>\n", "")]
)
def test_a_prefix_is_among_the_prompts_tokens(prompter, style, opening, tag):
    forced = prompter("variants/forced-prefix", f"prompt.style={style}", chat=f"{CHAT}{{{{ {opening!r} }}}}")
    free, german = ask(forced, None, "de")
    assert free.prefix == tag and german.prefix.startswith(f"{tag}Lösen wir")
    assert forced.tokenizer.decode(german.tokens) == german.text + german.prefix


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("prompt.system=Answer in {language}.", "prompt.system has {language}"),
        ("prompt.template={question}{instruction} {language}", "prompt.template has {language}"),
        ("prompt.instruction=In {language}: {question}", "prompt.instruction has {question}"),
        ("prompt.prefix={de: 'In {language}'}", "prompt.prefix has {language}"),
        ("prompt.prefix={Germna: Also}", "prompt.prefix: 'Germna'"),
        ("prompt.instruction=['In {language}.', 'Be brief.']", "no {language} slot"),
        ("prompt.instruction={de: [a, b]}", "must be a text"),
        ("prompt.thinking=off", "no chat template with enable_thinking"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(prompter, setting, message):
    with pytest.raises(UserError, match=message):
        prompter(setting)


def test_the_chat_template_gets_thinking_and_a_date_that_stays(prompter):
    chat = "{{ strftime_now('%d %b %Y') }} {{ enable_thinking | default('unset') }}"
    texts = [ask(prompter(f"prompt.thinking={value}", chat=chat), None)[0].text for value in ("on", "off", "null")]
    assert texts == [f"26 Jul 2024 {value}" for value in (True, False, "unset")]


def test_a_base_model_gets_a_plain_prompt(prompter):
    settings = ["prompt.template={question}{instruction}", "prompt.system=Be right."]
    plain = prompter(*settings, "prompt.examples=[{question: Q, response: R}]", chat=None)
    assert ask(plain, None)[0].text == "Be right.\n\nUser: Q\n\nAssistant: R\n\nUser: How many?\n\nAssistant:"
    assert plain.stop_strings.strings == ("\nUser:",) and prompter().stop_strings.strings == ()


def test_thinking_tags_survive_as_control_tokens(prompter, tmp_path):
    tokenizer = prompter().tokenizer
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.encode("<think>a</think><|im_start|>b<|im_end|>")
    assert prompter().decode(np.array([266, *ids])) == "<think>a</think>b"


def test_a_tokenizer_that_drops_spaces_is_refused(prompter, tmp_path):
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    with pytest.raises(UserError, match="does not give a text back.*Janethas3eggs"):
        prompter()


def test_the_recipes_limit_is_for_their_own_data():
    assert load_config("qwen2.5-7b").data.limit == 18140 and load_config("qwen2.5-7b", NAMED).data.limit is None
    assert load_config("qwen2.5-7b", [*NAMED, "data.limit=5"]).data.limit == 5
    assert load_config("qwen2.5-7b").reward.detector == "facebook/fasttext-language-identification"


# As Qwen3's and DeepSeek-R1's do.
DROPS_THINKING = (
    "{% for m in messages %}{{ m.role }}: "
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}\n{% endfor %}"
)


def test_a_worked_example_keeps_its_thinking(prompter):
    example = "prompt.examples=[{question: One, response: '<think>Count.</think> 1'}]"
    (prompt,) = ask(prompter("prompt.style=r1", example, chat=DROPS_THINKING), None)
    assert "assistant: <think>Count.</think> 1\n" in prompt.text and "\0" not in prompt.text
    with pytest.raises(UserError, match="drops or rewrites a turn of prompt.system or prompt.examples"):
        ask(prompter(example, chat="{{ messages[-1].content }}"), None)
