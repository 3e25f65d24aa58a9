"""The manual's examples, on the demo cohort."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, hub_file, run
from wsi_features.cli.main import main, parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(examples(page, "sh")).replace("\\\n", "").replace("python run_extract.py", "wsi-features extract")
    words = (shlex.split(line, comments=True) for line in re.split(r"\n|&&", lines))
    return [line[1:] for line in words if line[:1] == ["wsi-features"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hub_file("timm/resnet18.a1_in1k")
    path = tmp_path_factory.mktemp("manual")
    assert run("demo", cwd=path).returncode == 0
    return path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    assert all(parse(words).command for words in commands(page))
    assert [
        link for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()) if not (page.parent / link).exists()
    ] == []


def test_after_the_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    page, names = ROOT / "docs" / "after-the-run.md", {}
    assert [main(words) for words in commands(page)] == [0, 0, 0]
    exec(examples(page, "python")[0], names)
    assert names["accuracy"] == 1 and names["loss"] < 0.1
    # The drawn tumour is the darkest part of the slide.
    bag, slide = names["bag"], names["slide"]
    brightness = np.array([np.mean(slide.read_region(xy, 0, (256, 256)).convert("L")) for xy in bag.coords.tolist()])
    inside = (bag.coords + 256 <= slide.dimensions).all(axis=1)
    assert brightness[names["attention"][1].argmax()] < np.percentile(brightness[inside], 25)
    assert Image.open("attention.png").width == 800


def test_python_api(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    usage, own_model = examples(ROOT / "docs" / "python.md", "python")
    exec(usage, {})
    assert re.match(r"\[\]\n\(\d+, 512\) .* 0.5\n", capsys.readouterr().out)
    (folder / "own.py").write_text(own_model)
    words = ["--csv", "demo/slides/slides.csv", "--out", "own", "--limit", 1, "--backend", "eager"]
    assert "my_model: 1 done" in run("extract", *words, "--encoder", "own.py:my_model").stdout
