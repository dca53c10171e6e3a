"""A small continuous-batching engine on attnhub: a paged cache, chunked prefill mixed with decodes, CUDA graphs.

python examples/serve.py                       SmolLM2-135M-Instruct answers a few prompts (needs transformers)
python examples/serve.py "Why is the sky blue?"
python examples/serve.py --random-weights      the same engine with no download
"""

import argparse
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from llama import Llama
from rich.live import Live
from rich.text import Text

import attnhub

PROMPTS = (
    "What is the capital of France?",
    "Write a two-line poem about the sea.",
    "Explain in one sentence what a GPU is.",
    "List three fruits.",
)
SMALL_LLAMA = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    tokens: list[int] = dataclasses.field(default_factory=list)  # The answer so far.
    done: bool = False
    cached: int = 0  # Tokens whose keys and values are in the cache.
    pages: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))

    def pending(self, most: int) -> list[int]:
        """The next tokens to feed: a chunk of the prompt, or else the last one generated."""
        return self.prompt[self.cached : self.cached + most] or self.tokens[-1:]


class Engine:
    """Greedy generation. A step holds at most `max_seqs` sequences and `max_tokens` tokens."""

    def __init__(
        self,
        model: Llama,
        *,
        pages: int = 512,
        page_size: int = 16,
        max_seqs: int = 16,
        max_tokens: int = 512,
        max_len: int = 2048,
        stop: Collection[int] = (),
        graphs: bool = True,
    ) -> None:
        if max_tokens < 1:
            raise ValueError(f"got max_tokens={max_tokens}, expected at least one token a step")
        self.model, self.page_size, self.stop, self.max_tokens = model, page_size, stop, max_tokens
        self.max_seqs, self.max_len = min(max_seqs, max_tokens), min(max_len, pages * page_size)
        self.free_pages = list(range(pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        model.allocate(pages, page_size, self.max_len)

        heads = {"q_heads": model.q_heads, "kv_heads": model.kv_heads, "head_dim": model.head_dim}
        spec = attnhub.Spec(**heads, dtype=model.dtype, kv="paged", page_size=page_size)
        limits = {"max_seqs": self.max_seqs, "max_kv_len": self.max_len}
        self.plan = attnhub.Plan(spec, model.device, **limits, max_tokens=max_tokens)
        self.plan.warmup()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        if graphs and model.device.type == "cuda":
            spec = dataclasses.replace(spec, max_q_len=1)
            self.decode_plan = attnhub.Plan(spec, model.device, **limits, max_tokens=self.max_seqs, cuda_graph=True)
            self._capture()

    @torch.no_grad()  # In inference mode, torch would refuse any later capture outside it.
    def _capture(self) -> None:
        """Record a decode step for each power of two of sequences. One plan serves all the graphs."""
        model, plan, pool = self.model, self.decode_plan, torch.cuda.graph_pool_handle()
        self.graph_inputs = self._padding().to(model.device)
        plan.update(attnhub.Batch.paged(kv_lens=[0], page_table=[[0]]))
        sizes = {min(1 << i, self.max_seqs) for i in range(self.max_seqs.bit_length() + 1)}
        for size in sorted(sizes, reverse=True):
            inputs, graph = self.graph_inputs[:, :size], torch.cuda.CUDAGraph()
            model.greedy(model.forward(plan, *inputs))  # Whatever has to be compiled or loaded is done here.
            with torch.cuda.graph(graph, pool):
                self.graphs[size] = graph, model.greedy(model.forward(plan, *inputs))

    def _padding(self) -> torch.Tensor:
        """Token, position and slot for rows that hold no sequence. Slot -1 writes nothing."""
        return torch.tensor([[0], [0], [-1]]).repeat(1, self.max_seqs)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, prompt: Sequence[int], max_new_tokens: int) -> Request:
        if not len(prompt) or max_new_tokens < 1 or len(prompt) + max_new_tokens > self.max_len:
            got = f"{len(prompt)} prompt tokens and {max_new_tokens} new ones"
            raise ValueError(f"got {got}, expected at least one of each and at most {self.max_len} in all")
        self.waiting.append(Request(list(prompt), max_new_tokens))
        return self.waiting[-1]

    def _admit(self) -> None:
        """A request starts once all the pages that it may need are free, so it is never evicted."""
        while self.waiting and len(self.running) < self.max_seqs:
            request = self.waiting[0]
            count = -(-(len(request.prompt) + request.max_new_tokens) // self.page_size)
            if count > len(self.free_pages):
                return
            request.pages = np.array([self.free_pages.pop() for _ in range(count)], np.int32)
            self.running.append(self.waiting.popleft())

    def _schedule(self) -> dict[Request, list[int]]:
        """Decodes go first, and chunks of prompts fill the rest of the step."""
        work, room = {}, self.max_tokens
        for request in sorted(self.running, key=lambda request: not request.tokens):
            if room:
                work[request] = request.pending(room)
                room -= len(work[request])
        return work

    def _describe(self, work: dict[Request, list[int]]) -> tuple[attnhub.Batch, torch.Tensor]:
        """The step's batch, and each token with its position and its slot in the cache."""
        q_lens = np.array([len(tokens) for tokens in work.values()])
        kv_lens = q_lens + [request.cached for request in work]
        table = np.full((len(work), max(len(request.pages) for request in work)), -1)
        for row, request in zip(table, work, strict=True):
            row[: len(request.pages)] = request.pages
        sequence = np.repeat(np.arange(len(work)), q_lens)
        positions = np.arange(len(sequence)) + (kv_lens - q_lens.cumsum())[sequence]
        slots = table[sequence, positions // self.page_size] * self.page_size + positions % self.page_size
        inputs = np.stack([np.concatenate(list(work.values())), positions, slots])
        return attnhub.Batch.paged(q_lens=q_lens, kv_lens=kv_lens, page_table=table), torch.from_numpy(inputs)

    def _next_tokens(self, work: dict[Request, list[int]]) -> list[int]:
        batch, inputs = self._describe(work)
        if self.graphs and inputs.shape[1] == len(work):
            self.decode_plan.update(batch)
            self.graph_inputs.copy_(torch.cat([inputs, self._padding()[:, len(work) :]], dim=1))
            graph, tokens = self.graphs[min(size for size in self.graphs if size >= len(work))]
            graph.replay()
            return tokens.tolist()[: len(work)]
        self.plan.update(batch)
        last = torch.tensor([len(tokens) for tokens in work.values()]).cumsum(0).to(self.model.device) - 1
        return self.model.greedy(self.model.forward(self.plan, *inputs.to(self.model.device))[last]).tolist()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run the model once. Returns the requests that have gained a token."""
        self._admit()
        work, advanced = self._schedule(), []
        for request, token in zip(work, self._next_tokens(work) if work else (), strict=True):
            request.cached += len(work[request])
            if request.cached >= len(request.prompt):
                request.tokens.append(token)
                advanced.append(request)
                if token in self.stop or len(request.tokens) == request.max_new_tokens:
                    request.done = True
                    self.free_pages.extend(request.pages.tolist())
                    self.running.remove(request)
        return advanced


def stream(engine: Engine, requests: Sequence[tuple[str, Request]], decode: Callable[[list[int]], str]) -> None:
    """Show every answer as it grows."""
    start, count = time.perf_counter(), 0
    with Live(refresh_per_second=15) as live:
        while engine.busy:
            count += len(engine.step())
            parts = [((f"> {prompt}\n", "bold"), f"{decode(request.tokens)}\n\n") for prompt, request in requests]
            live.update(Text.assemble(*(part for pair in parts for part in pair)))
    rate = count / (time.perf_counter() - start)
    print(f"{count} tokens, {rate:.0f} a second, on {engine.model.device} with the {engine.plan.backend} backend")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--random-weights", action="store_true", help="a small untrained model; prints token numbers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16, on CPU float32")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=64, help="tokens a step; longer prompts go in chunks")
    args = parser.parse_args(argv)
    dtype = getattr(torch, args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
    try:
        attnhub.available_backends(args.device)  # Refuses a device that this machine lacks.
        if args.random_weights:
            torch.manual_seed(0)
            model, stop = Llama(SMALL_LLAMA, args.device, dtype), []
            prompts, decode = [list(prompt.encode()) for prompt in args.prompts], str
        else:
            model, stop, prompts, decode = load(args.model, args.device, dtype, args.prompts)
        engine = Engine(model, max_tokens=args.max_tokens, stop=stop)
        requests = [engine.add(prompt, args.max_new_tokens) for prompt in prompts]
    except (ValueError, OSError, ImportError, attnhub.AttnHubError) as error:
        parser.exit(2, f"error: {error}\n")
    stream(engine, list(zip(args.prompts, requests, strict=True)), decode)


def load(name: str, device: str, dtype: torch.dtype, prompts: Sequence[str]) -> tuple:
    """A pretrained model, its stop tokens, the prompts as chat turns, and a function from tokens to text."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise ImportError(
            'a pretrained model needs `pip install ".[transformers]"`; or pass --random-weights'
        ) from None
    try:
        tokenizer, source = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except OSError as error:
        raise OSError(f"{name} could not be loaded as a folder or from the hub: {error}") from error
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return (
        Llama(source.config.to_dict(), device, dtype, source.state_dict()),
        [tokenizer.eos_token_id],
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False),
        lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main()
