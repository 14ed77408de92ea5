"""`eval` and `think` on a real SGLang server, by its own API and by OpenAI's. A proxy before it injects faults."""

import json
import socket
import subprocess
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import megatron_polygrpo
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.evaluation.standalone import Evaluation
from megatron_polygrpo.rollout import endpoint, supervisor
from megatron_polygrpo.rollout.standalone import open_sampler
from tests import forked, tiny
from tests.commands.evaluating import polygrpo, refusal, saved, signal_handlers  # noqa: F401
from tests.evaluation.folders import write_benchmark
from tests.sglang_envs import sglang_python

SOON = {"Retry-After-Ms": "1"}
RATE_LIMIT = (429, json.dumps({"error": {"message": "Too many requests"}}), SOON)


def reply(content, finish="stop", tokens=5, **message):
    usage = {} if tokens is None else {"usage": {"completion_tokens": tokens}}
    return (
        200,
        json.dumps({"choices": [{"message": {"content": content, **message}, "finish_reason": finish}], **usage}),
        {},
    )


@pytest.fixture(scope="module")
def server(toy, tmp_path_factory):
    """As a user starts it: with its tokenizer."""
    folder = tmp_path_factory.mktemp("server")
    settings = [str(toy), f"eval.benchmarks=mgsm={write_benchmark(folder / 'set')}", "eval.max_new_tokens=6"]
    settings.append("eval.retries=3")
    served = [*settings, "rollout.backend=sglang", f"rollout.python={sglang_python()}", f"run.dir={folder}"]
    evaluation = Evaluation(str(toy.parent / "model"), Config(), served)
    arguments = supervisor.server_arguments
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "server_arguments", lambda *of: [a for a in arguments(*of) if "tokenizer" not in a])
        with open_sampler(evaluation.config, evaluation.target.model, evaluation.prompter.stop_ids):
            patch.undo()
            address = tiny.wait_until(lambda: supervisor.read_address(RunFolder(folder), 0))
            forked.polygrpo("eval", toy.parent / "model", *settings, "--out", folder / "embedded")
            yield SimpleNamespace(url=address.url, key=address.key, settings=settings, right=saved(folder / "embedded"))
    assert not (folder / "live").exists()


@pytest.fixture
def proxy(server, monkeypatch):
    """`fault(body)` gives a chat request's status, body and headers, or None to pass it on. Status 0 hangs up."""
    state = SimpleNamespace(fault=lambda body: None, bodies=[], listing=None)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if sent:
                state.bodies.append(body := json.loads(sent))
            status, text, headers = (state.fault(body) if sent else state.listing) or self.forward(sent)
            if status:
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def forward(self, sent):
            connection = HTTPConnection(urlsplit(server.url).netloc)
            connection.request(self.command, self.path, sent or None, dict(self.headers))
            with connection.getresponse() as response:
                return response.status, response.read().decode(), {}

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        yield state
        http.shutdown()


def texts(rows):
    """SGLang writes ! for an id that the tokenizer lacks."""
    return [(row["question"], row["response"].replace("!", ""), row["tokens"], row["truncated"]) for row in rows]


def everything_in(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


def test_its_own_api_answers_as_the_embedded_sampler(server, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYGRPO_SGLANG_KEY", server.key)
    polygrpo("eval", server.url, *server.settings, "--out", tmp_path)
    assert saved(tmp_path) == server.right != []


def test_openais_api_answers_alike_despite_faults_and_the_key_is_never_stored(server, proxy, tmp_path, capsys):
    faults = [RATE_LIMIT, RATE_LIMIT, (500, "{}", SOON), (503, "<html>busy</html>", SOON), (0, "", {})]
    faults += [(200, "", {}), (200, "<html>", {}), (200, '{"choices": []}', {}), (200, '{"error": "overloaded"}', {})]
    faults += [reply(None, tokens=0), reply(""), reply(" \n", tokens=None), reply("#### 0", "abort")]
    count = len(faults)
    proxy.fault = lambda body: faults.pop() if faults else None
    polygrpo("eval", proxy.url, *server.settings, "rollout.concurrency=2", "eval.retries=20", "--out", tmp_path)
    # The model's generation_config.json has a repetition penalty, which would change these.
    assert texts(saved(tmp_path)) == texts(server.right) and len(proxy.bodies) == count + 8
    polygrpo("report", tmp_path)
    assert server.key not in everything_in(tmp_path) + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("fault", "message"),
    [(RATE_LIMIT, "Lower rollout.concurrency"), ((502, "", SOON), "502"), (reply("", tokens=0), "3 empty replies")],
)
def test_a_lasting_fault_is_no_wrong_answer_and_the_command_resumes(server, proxy, tmp_path, capsys, fault, message):
    words = ["eval", proxy.url, *server.settings, "eval.retries=2", "rollout.concurrency=1", "--out", tmp_path]
    proxy.fault = lambda body: fault if len(proxy.bodies) > 3 else None
    with pytest.raises(SystemExit, match="1"):
        polygrpo(*words)
    assert message in capsys.readouterr().err and texts(saved(tmp_path)) == texts(server.right[:3])
    proxy.fault = lambda body: None
    polygrpo(*words)
    assert "5 questions to ask" in capsys.readouterr().err and texts(saved(tmp_path)) == texts(server.right)
    assert "eval.request was {}" in refusal(capsys, *words, "eval.request={reasoning_effort: low}")


def test_thinking_is_put_back_and_odd_replies_are_graded(server, proxy, tmp_path, capsys):
    thought = "Adding the two numbers is all that there is to do here."
    replies = {
        "0 + 0": reply("\\boxed{0}", reasoning_content=thought),
        "1 + 1": reply(f"{thought}</think>\\boxed{{2}}", tokens=None),
        "2 + 2": reply(None, "length", reasoning="Perhaps \\boxed{4}, but"),
        "3 + 3": reply("", tokens=1),
    }
    proxy.fault = lambda body: replies[body["messages"][-1]["content"][4:9]]
    settings = ["prompt.style=r1", "reward.min_thinking=9", "eval.languages=[en]", "eval.retries=1"]
    polygrpo("eval", proxy.url, *server.settings, *settings, "--out", tmp_path)
    assert [(row["strict"], row["format"]) for row in saved(tmp_path)] == [(True, True)] * 2 + [(False, False)] * 2
    assert "1 responses hold no text" in capsys.readouterr().out
    assert (tmp_path / "tables" / "means.csv").read_text().splitlines()[1].endswith(",unmeasured")


def test_a_provider_gets_only_standard_fields_and_the_limit_by_its_own_name(server, proxy, tmp_path):
    error = {"message": "Use 'max_completion_tokens' instead.", "param": "max_tokens"}
    proxy.listing = (404, "", {})
    proxy.fault = lambda body: (400, json.dumps({"error": error}), {}) if "max_tokens" in body else None
    settings = ["eval.served_model=theirs", "eval.request={temperature: null, user: me}", "eval.limit=1"]
    polygrpo("eval", proxy.url, *server.settings, *settings, "--out", tmp_path)
    assert proxy.bodies[-1].keys() == {"model", "messages", "max_completion_tokens", "user"}
    assert all(row["tokens"] <= 6 for row in saved(tmp_path))


def test_bad_input_is_refused_before_anything_is_written(server, proxy, tmp_path, capsys, monkeypatch):
    def refused(url, *words):
        said = refusal(capsys, "eval", url, *server.settings, *words, "--out", tmp_path / "out")
        assert "secret" not in said and not (tmp_path / "out").exists() and not proxy.bodies
        return said

    assert "does not serve eval.served_model=other" in refused(proxy.url, "eval.served_model=other")
    assert "no password" in refused(proxy.url.replace("//", "//me:secret@"))
    assert "no query" in refused(f"{proxy.url}?key=secret")
    assert "is not a URL" in refused("http://127.0.0.1:port/v1")
    assert "first words" in refused(proxy.url, "prompt.prefix={default: So}")
    assert "See eval.temperature" in refused(proxy.url, "eval.request={temperature: 1}")
    assert "needs the model's weights" in refused(proxy.url, "--lens")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert "Set OPENAI_API_KEY" in refused(proxy.url)
    proxy.listing = (401, json.dumps({"error": {"message": "Incorrect API key: secret"}}), {})
    assert "Incorrect API key: <key>" in refused(proxy.url)
    proxy.listing = (200, json.dumps({"data": [{"id": "a"}, {"id": "b"}]}), {})
    assert "It lists a, b." in refused(proxy.url)
    with socket.socket() as deaf, pytest.raises(SystemExit, match="1"):
        deaf.bind(("127.0.0.1", 0))
        polygrpo("eval", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", *server.settings, "--out", tmp_path / "out")
    assert "Check that it is running" in capsys.readouterr().err


def test_a_signal_ends_a_long_wait(server, proxy, tmp_path):
    proxy.fault = lambda body: (429, "{}", {"Retry-After": "100"})
    process = forked.start(tmp_path / "log", "eval", proxy.url, *server.settings, "--out", tmp_path / "out")
    tiny.wait_until(lambda: proxy.bodies or not process.is_alive())
    process.terminate()
    process.join(90)
    process.kill()
    assert process.exitcode == 75 and "Traceback" not in (tmp_path / "log").read_text()


def test_think_needs_no_torch(server, proxy, tmp_path):
    words = ["think", proxy.url, *server.settings, "eval.limit=2", "--out", str(tmp_path)]
    code = f"import sys; from megatron_polygrpo.cli import main; main({words}); assert 'torch' not in sys.modules"
    assert "pass@k" in subprocess.check_output([sys.executable, "-c", code], text=True)
    assert sum(body["messages"][-1]["content"].endswith("In Thai.") for body in proxy.bodies) == 8
    assert len(saved(tmp_path)) == 28 and sum(body["temperature"] == 0.7 for body in proxy.bodies) == 16


def test_from_python_a_sampled_evaluation_does_not_block_a_greedy_one(server, proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sampled = megatron_polygrpo.evaluate(proxy.url, *server.settings, "eval.samples=2", "eval.temperature=0.7")
    polygrpo("eval", proxy.url, *server.settings)
    greedy = sampled.path.with_name(sampled.path.name.removesuffix("-t0.7-n2"))
    assert (len(saved(sampled.path)), len(saved(greedy))) == (16, 8) and sampled.metrics["mgsm/passed/all"] == 0
