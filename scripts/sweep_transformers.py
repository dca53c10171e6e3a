"""Compares attnhub with eager attention on every family in transformers.

    python scripts/sweep_transformers.py [FAMILY ...]

Each family is built small, once with each implementation and with the same weights. It then runs every scenario that
its eager form can: plain, padded and packed prompts, spans of token types, and generation with both kinds of cache.
Exit status 1 means that a result differed, that an error was not a refusal, or that the warning about a model that
never calls attnhub was missing or wrong.
"""

import argparse
import contextlib
import copy
import inspect
import logging
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import tiny_models
import torch
import transformers
from transformers.models.auto import modeling_auto

import attnhub
from attnhub.integrations.transformers import _attention
from attnhub.models.trace import build

PROMPT, TARGET, PADDING = 30, 17, 7  # The prompt is longer than a small model's windows, chunks and lists of keys.
TOLERANCE = 2e-4  # Of the largest value. This is well above float32's rounding.
FAULTS = ("DIFFERENT", "ERROR", "WARNING WRONG")
# The classes that can generate, by family.
GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "bert": [{"is_decoder": True}],
    "gemma3_text": [{"use_bidirectional_attention": True}],
    "gemma4_text": [{"use_bidirectional_attention": "all"}],
    "gpt2": [{"scale_attn_by_inverse_layer_idx": True}, {"reorder_and_upcast_attn": True}],
    "kolibri1_1": [
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "indexed_attention"] * 2, "mlp_only_layers": []}
        | {"index_layers": [1], "kv_source_layers": None, "index_num_heads": 2}
    ],
    "llama": [{"is_causal": False}],
    "minimax_m3_vl_text": [
        {"layer_types": ["full_attention", "minimax_m3_sparse"] * 30, "index_block_size": 1, "index_n_heads": 2}
    ],
    "qwen2": [{"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 3, "layer_types": None}],
}


class Scenario(NamedTuple):
    run: Callable[[Any, dict[str, Any]], torch.Tensor]
    inputs: dict[str, Any]


def _first_tensor(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output if output.is_floating_point() and output.ndim else None
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else ()
    return next((found for each in parts if (found := _first_tensor(each)) is not None), None)


def _forward(inputs: dict[str, Any]) -> Scenario:
    def run(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        result, mask = _first_tensor(model(**copy.deepcopy(inputs))), inputs.get("attention_mask")
        return result[mask.bool()] if mask is not None and result.shape[:2] == mask.shape else result

    return Scenario(run, inputs)


def _generate(inputs: dict[str, Any], **options: Any) -> Scenario:
    def forced(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # Rounding may flip a greedy choice.
        return torch.zeros_like(scores).index_fill_(1, torch.tensor(3 + ids.shape[1] % 16), 1)

    def run(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        settings = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True} | options
        result = model.generate(
            **inputs, **settings, logits_processor=[forced], output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(result.logits)

    return Scenario(run, inputs)


def _other_inputs(model: Any) -> dict[str, torch.Tensor]:
    """What a model takes beside text, or in its place."""
    takes, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (2, TARGET))
    with contextlib.suppress(AttributeError, TypeError):
        if "pixel_values" in takes and not model.can_generate():
            vision = getattr(config, "vision_config", config)
            size = getattr(vision, "image_size", 64)
            if max(sides := (size, size) if isinstance(size, int) else size) <= 512:
                frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
                inputs["pixel_values"] = torch.randn(2, *frames, getattr(vision, "num_channels", 3), *sides)
        elif model.main_input_name == "input_features":
            inputs["input_features"] = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        elif model.main_input_name == "input_values":
            inputs["input_values"] = torch.randn(2, 6000)
    return inputs


def scenarios(model: Any) -> Iterator[tuple[str, Scenario]]:
    takes, others, at = inspect.signature(model.forward).parameters, _other_inputs(model), torch.arange(PROMPT)
    if others.keys() - {"decoder_input_ids"}:
        yield "no text", _forward(others)
    if "input_ids" not in takes:
        return
    ids = {"input_ids": torch.randint(3, 20, (2, PROMPT))}
    # CLIP and its kin return the state of the last token of the text, which they find by its id.
    end = getattr(model.config.get_text_config(), "eos_token_id", None)
    ids["input_ids"][:, PROMPT - PADDING - 1] = end if isinstance(end, int) and end > 2 else 20
    full, left, right = (torch.stack([at >= 0, x]).long() for x in (at >= 0, at >= PADDING, at < PROMPT - PADDING))
    yield "no mask", _forward(ids | others)
    for name, mask in (("left padding", left), ("right padding", right)):
        yield name, _forward(ids | others | {"attention_mask": mask})
    if "position_ids" in takes:
        packed = {"position_ids": (at % (PROMPT - PADDING)).repeat(2, 1), "use_cache": False}
        yield "packed", _forward(ids | others | packed)
    for name in {"token_type_ids", "mm_token_type_ids"} & takes.keys():
        yield "spans", _forward(ids | others | {name: (at // 8 == 1).long().repeat(2, 1), "attention_mask": full})
    if model.can_generate():
        yield "generate", _generate(ids | {"attention_mask": full})
        yield "generate after left padding", _generate(ids | {"attention_mask": left})
        yield "generate with a static cache", _generate(ids | {"attention_mask": left}, cache_implementation="static")


def _outcome(scenario: Scenario, model: Any) -> torch.Tensor | Exception:
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return scenario.run(model, scenario.inputs).float()
    except Exception as error:
        return error


class Observer(logging.Handler):
    """Counts the calls of attnhub's attention function, and keeps its warnings and its reasons for falling back."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.warned, self.fallbacks = 0, False, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        self.warned |= "never calls attnhub" in record.getMessage()

    def _attention(self, *args: Any, **keywords: Any) -> Any:
        self.calls += 1
        return _attention.attention(*args, **keywords)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        transformers.AttentionInterface.register("attnhub", self._attention)
        handlers = mock.patch.object(logging.getLogger("attnhub"), "handlers", [self])
        with handlers, mock.patch.object(_attention, "_note_fallback", self.fallbacks.add):
            yield


def _failure(error: Exception) -> tuple[str, str]:
    return "refused" if isinstance(error, attnhub.Unsupported) else "ERROR", f"{type(error).__name__}: {error}"


def _gap(got: torch.Tensor | Exception, expected: torch.Tensor) -> float:
    """The largest difference over the largest value, and NaN if they cannot be compared."""
    if isinstance(got, Exception) or got.shape != expected.shape:
        return math.nan
    finite = expected.abs() < 1e30  # Models mark impossible tokens with more.
    return float((got - expected)[finite].abs().max() / expected[finite].abs().max().clamp(min=1e-30))


def _cause(eager: Any, scenario: Scenario, expected: torch.Tensor, gap: float) -> str:
    """Two kinds of model differ under any other attention, which tests on the eager model alone tell."""
    inputs = scenario.inputs
    if "attention_mask" in inputs and not inputs["attention_mask"][:, 0].all():  # Only left padding sees no key.
        changed = inputs | {"input_ids": inputs["input_ids"].where(inputs["attention_mask"].bool(), 5)}
        if _gap(_outcome(scenario._replace(inputs=changed), eager), expected) > TOLERANCE:
            return "differs, as eager's result depends on the left padding's tokens"
    nudged = copy.deepcopy(eager)
    for weight in nudged.parameters():
        if weight.is_floating_point():
            weight.data.mul_(1 + 2**-23 * torch.randn_like(weight))
    if 4 * _gap(_outcome(scenario, nudged), expected) > gap:
        return "differs about as much as eager does when its weights' last bits change"
    return "DIFFERENT"


def _with_attnhub(eager: Any) -> Any:
    """The model as it is loaded with attnhub, sharing the tensors of the eager one."""
    with torch.device("meta"):
        model = type(eager)._from_config(copy.deepcopy(eager.config), attn_implementation="attnhub").eval()
    for name, ours in model.named_modules():
        theirs = vars(eager.get_submodule(name))
        shared = [key for key, value in theirs.items() if isinstance(value, torch.Tensor)]
        vars(ours).update({key: theirs[key] for key in (*shared, "_parameters", "_buffers")})
    return model


def compare(eager: Any, runs: list[tuple[str, Scenario, torch.Tensor]]) -> tuple[str, str]:
    """The verdict on a model, and its details."""
    seen, failures = Observer(), []
    with seen.watching():
        try:
            model = _with_attnhub(eager)
        except Exception as error:
            return _failure(error)
        for name, scenario, expected in runs:
            if isinstance(got := _outcome(scenario, model), Exception):
                verdict, detail = _failure(got)
                failures.append((verdict, f"{name}: {detail}"))
                continue
            if not (gap := _gap(got, expected)) <= TOLERANCE:
                failures.append((_cause(eager, scenario, expected, gap), f"{name}: by {gap:.1e}"))
    if seen.warned and seen.calls:
        failures.append(("WARNING WRONG", "it does call attnhub"))
    if failures:
        return min(failures)[0], "; ".join(detail for _, detail in sorted(failures))
    if not seen.calls:
        return ("same, and warned that it never calls attnhub" if seen.warned else "same, and not called here"), ""
    return ("same, with a dense fallback" if seen.fallbacks else "same, on attnhub"), "; ".join(sorted(seen.fallbacks))


def check(family: str) -> Iterator[tuple[str, str, int]]:
    """For the family and each of its variants: the verdict, its details, and how many scenarios ran."""
    try:
        default = tiny_models.default_config(family)
    except Exception:
        yield "not built", "", 0
        return
    default |= {"architectures": [GENERATORS[family]]} if family in GENERATORS else {}
    for changes in ({}, *VARIANTS.get(family, ())):
        torch.manual_seed(0)
        failures: list[str] = []
        for _, eager in tiny_models.candidates(default | changes, failures):
            outcomes = [(name, each, _outcome(each, eager)) for name, each in scenarios(eager)]
            failures.append(repr(outcomes[0][2]) if outcomes else "no inputs are known for it")
            if runs := [run for run in outcomes if isinstance(run[2], torch.Tensor) and run[2].isfinite().any()]:
                yield *compare(eager, runs), len(runs)
                break
        else:
            yield "not built", "; ".join(dict.fromkeys(each[:130] for each in failures)), 0


def sweep(families: list[str]) -> int:
    attnhub.integrations.transformers.register()
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    totals, ran = Counter[str](), 0
    for family in families:
        with build.offline():
            for verdict, detail, count in check(family):
                totals[verdict] += 1
                ran += count
                print(" ".join(f"{family}: {verdict} ({count}). {detail}".split())[:400], flush=True)
    print(f"\ntransformers {transformers.__version__}, {ran} scenarios")
    for verdict, count in sorted(totals.items()):
        print(f"{count:5}  {verdict}")
    return int(any(totals[each] for each in FAULTS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="values of model_type (default: all)")
    sys.exit(sweep(parser.parse_args().families or sorted(transformers.CONFIG_MAPPING.keys())))
