"""The Python code in the manual, and the Trainer example."""

import re
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file

from capi import ROOT


def run_page(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_python_page_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = run_page("python.md")
    assert namespace["b"] == pytest.approx(-3e-3, rel=1e-4) and namespace["w"].mean() < -1e-3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_pytorch_page_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = run_page("pytorch.md")
    # The loss of an untrained model is above 1.
    assert (namespace["model"](namespace["inputs"]) - namespace["inputs"]).square().mean() < 0.85
    assert namespace["saved"]["opt"]["state"]["0.weight"]["left_basis"].shape == (256, 32)


def test_the_page_on_migrating_from_adamw_runs():
    namespace = run_page("from-adamw.md")
    assert namespace["nystep_adamw_loss"] == pytest.approx(namespace["torch_adamw_loss"], rel=1e-4)
    # The loss of an untrained model is above 0.4.
    assert namespace["nystep_adamw_loss"] != namespace["clean_loss"] < 0.03


@pytest.mark.filterwarnings("ignore:.pin_memory. argument")
def test_trainer_fine_tunes_and_resumes_bit_identically(monkeypatch, tmp_path, capsys):
    def fine_tune(directory, *options):
        monkeypatch.setattr(sys, "argv", ["trainer_finetune.py", str(tmp_path / directory), *map(str, options)])
        runpy.run_path(str(ROOT / "examples/python/trainer_finetune.py"), run_name="__main__")
        assert float(capsys.readouterr().out.split("accuracy on unseen words:")[1]) >= 0.9
        return load_file(tmp_path / directory / "checkpoint-12/model.safetensors")

    uninterrupted, resumed = fine_tune("unbroken"), fine_tune("resumed", "--resume", tmp_path / "unbroken/checkpoint-6")
    assert not (tmp_path / "resumed/checkpoint-6").exists()
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    saved = torch.load(tmp_path / "resumed/checkpoint-12/optimizer.pt", weights_only=True)
    assert saved["state"][0]["counts"].tolist() == [12, 12] and "left_basis" in saved["state"][0]
    assert saved["param_groups"][0]["param_names"][0] == "bert.embeddings.word_embeddings.weight"
