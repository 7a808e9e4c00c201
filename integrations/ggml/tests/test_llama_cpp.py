"""Installs the back end by docs/llama-cpp.md, and runs it in an unchanged llama.cpp.

./dev sets LLAMA_PREFIX, LLAMA_SOURCE and CONVERTER_PACKAGES.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/llama-cpp.md").read_text()
ENVIRONMENT = {**os.environ, "LIBATTN": str(ROOT), "OMP_WAIT_POLICY": "passive"}
LAYERS = 30
TOKENS = 24
# The answer must be read from far back in the prompt, so it depends on attention, and no token of
# it is a near tie.
SENTENCE = "Seven purple otters carried a wooden piano across the frozen harbour of Tallinn."
RECALL = f"{SENTENCE} " * 5 + "Seven purple"
RECALLED = SENTENCE.removeprefix("Seven purple")


def run(command, folder, **variables):
    return subprocess.run(
        command,
        cwd=folder,
        env={**ENVIRONMENT, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def succeed(command, folder, **variables):
    result = run(command, folder, **variables)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def commands_under(heading):
    return re.search(rf"^## {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]


def follow(heading, folder, **variables):
    return succeed(["bash", "-ec", commands_under(heading)], folder, **variables)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-cpp")
    follow("Build", folder)
    shutil.rmtree(folder / "build-attn")
    return folder


@pytest.fixture(scope="module")
def with_model(installed):
    follow("Convert a model", installed, PYTHONPATH=os.environ["CONVERTER_PACKAGES"])
    yield installed
    (installed / "model.gguf").unlink()


def llama(program, options):
    command = [f"{os.environ['LLAMA_PREFIX']}/bin/{program}", "--model", "model.gguf", "--verbose"]
    command += ["--flash-attn", "on", "--override-tensor", "^$=CPU", "--threads", "2"]
    return [*command, "--ctx-size", "768", "--no-warmup", *options]


def loading(folder, back_end):
    return {"GGML_BACKEND_PATH": f"{folder}/attn/lib/libggml-attn.so"} if back_end else {}


def runs_in(log):
    """libattn's runs, all of which must have been on lists of cells."""
    counts = re.findall(r"libattn: (\d+) runs, (\d+) on lists of cells", log)
    assert counts, log[-4000:]
    assert all(runs == listed for runs, listed in counts)
    return sum(int(runs) for runs, _ in counts)


def complete(prompt, options, folder, *, back_end):
    greedy = ["--temp", "0", "-n", str(TOKENS), "-no-cnv", "--no-display-prompt"]
    command = llama("llama-completion", [*greedy, "--prompt", prompt, *options])
    return succeed(command, folder, **loading(folder, back_end))


def post(socket_path, request):
    """The server's answer, or None while it is starting."""
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        if connection.sock.connect_ex(str(socket_path)) != 0:
            return None
        connection.request("POST", "/completion", json.dumps(request))
        response = connection.getresponse()
        assert response.status in (200, 503), response.read()
        return json.load(response) if response.status == 200 else None


def serve(prompts, options, folder, *, back_end):
    """Has llama-server complete the prompts together, and returns its answers and its log."""
    request = {"prompt": prompts, "n_predict": 10, "temperature": 0, "return_tokens": True}
    with TemporaryDirectory() as scratch:
        address, log = Path(scratch, "server.sock"), Path(scratch, "log")
        options = ["--host", address, "--parallel", str(len(prompts)), *options]
        environment = {**ENVIRONMENT, **loading(folder, back_end)}
        command = llama("llama-server", options)
        with log.open("w") as stream:
            server = subprocess.Popen(command, cwd=folder, env=environment, stderr=stream)
        with server:
            try:
                while (answers := post(address, request)) is None:
                    assert server.poll() is None, log.read_text(errors="replace")[-4000:]
                    time.sleep(0.1)
            finally:
                server.terminate()
        return sorted(answers, key=lambda answer: answer["index"]), log.read_text(errors="replace")


def test_the_page_names_the_tested_packages():
    pins = re.findall(r"^llama_cpp_\w+=(.*)", (ROOT / "tools/dev/ggml.sh").read_text(), re.M)
    assert len(pins) == 2
    assert all(pin in commands_under("Get llama.cpp") for pin in pins)


def test_the_op(installed):
    succeed(["meson", "configure", "build-ggml", "-Dtests=true"], installed)
    test = ["meson", "test", "-C", "build-ggml", "--print-errorlogs"]
    succeed(test, installed)


def test_the_source_of_another_ggml_is_refused(installed, tmp_path):
    for name in ("include/ggml-backend.h", "src/ggml-backend-impl.h"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("/* another version */\n")
    options = [f"-Dggml_prefix={os.environ['LLAMA_PREFIX']}", f"-Dggml_source={tmp_path}"]
    options.append(f"-Dpkg_config_path={installed}/attn/lib/pkgconfig")
    result = run(["meson", "setup", "build", ROOT / "integrations/ggml", *options], tmp_path)
    assert result.returncode != 0
    assert "-Dggml_source does not match" in result.stdout


@pytest.mark.parametrize("function", ["ggml_version", "ggml_commit"])
def test_another_ggml_is_refused(installed, tmp_path, function):
    (tmp_path / "other.c").write_text(f'const char *{function}(void) {{ return "other"; }}\n')
    succeed(["cc", "-shared", "-fPIC", "other.c", "-o", "other.so"], tmp_path)
    command = [f"{os.environ['LLAMA_PREFIX']}/bin/llama-completion", "--list-devices"]
    path = f"{installed}/attn/lib/libggml-attn.so"
    assert "libattn: attention" in succeed(command, tmp_path, GGML_BACKEND_PATH=path).stdout
    refused = succeed(command, tmp_path, GGML_BACKEND_PATH=path, LD_PRELOAD=f"{tmp_path}/other.so")
    assert "libattn: attention" not in refused.stdout
    assert re.search(r"built for ggml 0\.12\.0 .* but the program has ggml .*other", refused.stderr)


def test_the_benchmark(installed, tmp_path):
    bench, model = ROOT / "integrations/ggml/bench", tmp_path / "random.gguf"
    packages = f"{os.environ['LLAMA_SOURCE']}/gguf-py"
    succeed([sys.executable, bench / "random_model.py", model], tmp_path, PYTHONPATH=packages)
    command = [sys.executable, bench / "speed.py", "--threads=2", "--tokens=8", "--rounds=1"]
    command.append(f"{os.environ['LLAMA_PREFIX']}/bin/llama-bench")
    missing = run([*command, tmp_path / "none.so", model], tmp_path)
    table = succeed([*command, installed / "attn/lib/libggml-attn.so", model], tmp_path).stdout
    model.unlink()
    assert missing.returncode != 0
    assert "none.so computed no attention" in missing.stderr
    titles = re.findall(r"^\| (.*?) tokens \|.*\| \d+\.\d\d \|$", table, re.MULTILINE)
    assert titles == ["Prefill of 8", "Decode after 0", "Decode after 8"]


@pytest.mark.download
def test_the_pages_example(with_model):
    result = follow("Run", with_model)
    assert "Paris" in result.stdout
    assert runs_in(result.stderr) >= 16 * LAYERS


@pytest.mark.download
@pytest.mark.parametrize(
    ("prompt", "options", "prompt_steps", "answer"),
    [
        ("1, 2, 3, 4, 5, 6,", [], 1, "7, 8, 9, 10, 11,"),
        (RECALL, [], 1, RECALLED),
        (RECALL, ["--ubatch-size", "64", "-ctk", "bf16", "-ctv", "bf16"], 2, RECALLED),
        (RECALL, ["-ctk", "q8_0", "-ctv", "q8_0"], 1, RECALLED),
        (RECALL, ["-ctk", "q4_0", "-ctv", "q4_0"], 1, RECALLED),
        (RECALL, ["-ctk", "q8_0", "-ctv", "q4_0"], 1, RECALLED),
    ],
    ids=["counting", "recall", "recall_in_two_batches_from_bf16", "q8_0", "q4_0", "mixed"],
)
def test_the_same_greedy_tokens(with_model, prompt, options, prompt_steps, answer):
    stock = complete(prompt, options, with_model, back_end=False)
    ours = complete(prompt, options, with_model, back_end=True)
    assert answer in stock.stdout
    assert ours.stdout == stock.stdout
    assert "libattn:" not in stock.stderr
    assert runs_in(ours.stderr) == (prompt_steps + TOKENS - 1) * LAYERS


@pytest.mark.download
@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_the_same_greedy_tokens_in_several_sequences(with_model, cache):
    # They begin alike, so a sequence that saw another's cells would give another's ending.
    endings = [
        RECALLED,
        " goats painted an iron bridge under the yellow moon of late autumn.",
        " robots sold fresh bread to every tired sailor in the old town.",
    ]
    prompts = [f"Seven purple{ending} " * 4 + "Seven purple" for ending in endings]
    stock, _ = serve(prompts, [cache], with_model, back_end=False)
    ours, log = serve(prompts, [cache], with_model, back_end=True)
    assert len(stock) == len(ours) == len(endings)
    for ending, expected, found in zip(endings, stock, ours):
        assert len(expected["tokens"]) == 10
        assert ending.startswith(expected["content"])
        assert found["tokens"] == expected["tokens"]
    assert runs_in(log) >= 10 * LAYERS


@pytest.mark.download
def test_another_quantised_type_is_left_to_ggml(with_model):
    result = complete(RECALL, ["-ctv", "q5_0"], with_model, back_end=True)
    assert RECALLED in result.stdout
    assert "k and v must be f32, f16, bf16, q8_0 or q4_0" in result.stderr
    assert runs_in(result.stderr) == 0
