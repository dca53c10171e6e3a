"""Runs the example in docs/writing-a-backend.md as a reader would, and holds the names that the page promises."""

import dataclasses
import re
from pathlib import Path

import torch

import attnhub
from attnhub.core import support
from attnhub.core.step import Capacity, Step

PAGE = (Path(__file__).parents[2] / "docs" / "writing-a-backend.md").read_text()
BACKEND, TESTS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ENTRY_POINT = re.search(r'"attnhub.backends"]\n(.*)', PAGE)[1].replace('"', "")
SPEC = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=64, dtype=torch.float16, page_size=16)


def install(machine):
    machine.become("cpu").install("plain-attention", "1.0", "plain_attention", BACKEND, ENTRY_POINT)


def test_the_example_passes_the_pages_own_test(machine):
    install(machine)
    page = {}
    exec(TESTS, page)
    (mark,) = page["test_conforms"].pytestmark
    assert len(mark.args[1]) > 50
    for case in mark.args[1]:
        page["test_conforms"](case)


def test_it_is_picked_for_what_it_declares_and_only_that(machine):
    install(machine)
    assert attnhub.Plan(SPEC).backend == "plain"
    assert attnhub.Plan(dataclasses.replace(SPEC, softcap=30.0)).backend == "torch"


def test_every_name_in_the_tables_exists(machine):
    install(machine)
    plan = attnhub.Plan(dataclasses.replace(SPEC, backend="plain"))
    step = Step(attnhub.Batch.paged(kv_lens=[1], page_table=[[0]])._meta, SPEC, torch.device("cpu"), Capacity(), 1)
    known = [
        dir(plan._runner._backend),
        dir(step),
        [field.name for field in dataclasses.fields(attnhub.Support)],
        support.FEATURES,
        support.NEEDS,
        support.REPAIRS,
    ]
    for table, names in zip(re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE), known, strict=True):
        promised = {name for row in table.splitlines() for name in re.findall(r"`(\w+)", row.split("|")[1])}
        assert promised
        assert promised <= set(names)
