"""Runs `vllm serve` on loopback under requests that come, go and are cancelled, and writes what it measured.

python -m tests.engines.vllm.serve FOLDER
"""

import concurrent.futures
import contextlib
import http.client
import json
import os
import pathlib
import random
import re
import socket
import sys
import threading
import time
import traceback

import torch
from vllm.entrypoints.cli.main import main as vllm_command
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.engines.vllm import engine, models
from tests.engines.vllm.cases import Case

CLIENTS, WAVES = (32, (100, 300)) if engine.GPU else (4, (6, 9))


class Client:
    def __init__(self, port):
        self.port = port

    @contextlib.contextmanager
    def request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, text, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                yield response

    def wait_until_idle(self):
        while True:
            with contextlib.suppress(ConnectionError), self.request("/metrics") as response:
                counts = re.findall(
                    r"^vllm:num_requests_(?:running|waiting)\{.*} (\S+)", response.read().decode(), re.M
                )
                if not any(map(float, counts)):
                    return
            time.sleep(0.2)

    def watch(self):
        self.wait_until_idle()
        with self.request("/collective_rpc", {"method": "watch"}) as response:
            return json.load(response)["results"][0]

    def complete(self, prompt, count, cancel):
        """Returns the tokens with their log-probabilities, or hangs up after the first."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": cancel}
        with self.request("/v1/completions", body | {"logprobs": 0, "return_token_ids": True}) as response:
            if cancel:
                assert response.readline().startswith(b"data:")
                return None
            choice = json.load(response)["choices"][0]
            assert len(choice["token_ids"]) == count
            return prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]


def load(client, model):
    rng, (prefixes, _) = random.Random(1), engine.prompts()
    readings, answers = [client.watch()], []
    for size in WAVES:
        jobs = []
        for i in range(size):
            words = [rng.randrange(3, models.VOCABULARY) for _ in range(rng.randint(1, engine.CHUNK // 2))]
            cancel = i % 3 == 2
            count = 100 if cancel else rng.randint(1, 2 * engine.NEW_TOKENS)
            jobs.append((rng.choice([*prefixes, []]) + words, count, cancel))
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
            answers += pool.map(lambda job: client.complete(*job), jobs)
        readings.append(client.watch())
    done, pair = list(filter(None, answers)), engine.references(model)
    got, expected = [torch.tensor(logprobs) for *_, logprobs in done], ([], [])
    for prompt, tokens, _ in done:
        for values, row in zip(expected, engine.logprobs(pair, prompt, tokens), strict=True):
            values.append(row[range(len(tokens)), tokens])
    growth = {f"{name}_growth": readings[2][f"{name}_bytes"] - readings[1][f"{name}_bytes"] for name in ("gpu", "host")}
    return engine.errors(got, *expected) | readings[2] | growth | {"done": len(done), "sent": len(answers)}


def drive(client, model, folder):
    try:
        (folder / "report.json").write_text(json.dumps(load(client, model)))
    except Exception:
        traceback.print_exc()
    os._exit(0)  # The test ends the engine's process with this one's group.


def main(folder):
    model, options = engine.save(Case("llama"), folder)
    engine.import_architectures(*model.config.architectures)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if hasattr(AttentionBackendEnum, "register"):
        options["attention_backend"] = "ATTNHUB"
    del options["enforce_eager"]
    options |= {"host": "127.0.0.1", "port": port, "worker_extension_cls": f"{__package__}.watch.WorkerExtension"}
    sys.argv = ["vllm", "serve", options.pop("model"), "--disable-uvicorn-access-log"]
    for name, value in options.items():
        sys.argv += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else str(value)]
    threading.Thread(target=drive, args=(Client(port), model, folder), daemon=True).start()
    vllm_command()


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
