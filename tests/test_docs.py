"""The manual's examples, on the demo cohort."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import wsi_features
from benchmarks.real_cohorts import write_bags
from tests.browser import viewing
from tests.inputs import read_jsonl, tiny_clip
from tests.support import DATA, ROOT, extract, hub_file, needs_data, run, section, write_slide
from wsi_features.cli.main import parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.xdist_group("manual")  # they share one demo
SETTING_UP = ("make", "source", "pip", "hf")


def examples(name, language):
    """List a page's blocks of code in one language."""
    pages = {page.name: page for page in PAGES}
    return re.findall(rf"```{language}\n(.*?)```", pages[name].read_text(), re.DOTALL)


def runnable(words):
    """Give a command stand-ins for a cluster, and for weights that need a token or are too large for a test."""
    stand_ins = {"uni_v2": "resnet18", "virchow2": "dinov2_small", "plip": "hf:clip", "HEAD:6379": "local"}
    words = [stand_ins.get(word, word) for word in words]
    arguments = parse(words)
    if arguments.command == "extract":
        words += ["--backend", "eager"]
        hub_file("timm/resnet50.tv_in1k")
    if arguments.command == "submit":
        words.insert(1, "--dry-run")
    return words


def run_commands(name):
    """Run a page's shell examples, and return what our commands print."""
    printed = ""
    script = "".join(examples(name, "sh")).replace("\\\n", "")
    script = script.replace("python run_extract.py", "wsi-features extract")
    # A step is a whole loop, or one command of a line.
    for step in re.findall(r"for .*?\ndone[^\n]*|[^\n&]+", script, re.DOTALL):
        words = shlex.split(step, comments=True)
        if words[:2] == ["wsi-features", "view"]:
            without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with viewing(*words[2:]) as (address, _):
                printed += without_proxy.open(address).read().decode()[:300]
        elif words[0] == "wsi-features":
            result = run(*runnable(words[1:]))
            assert result.returncode == 0, (step, result.stderr)
            printed += result.stdout
        elif words[0] not in SETTING_UP:
            subprocess.run(["bash", "-c", step], check=True)
    return printed


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    hub_file("timm/resnet18.a1_in1k")
    path = tmp_path_factory.mktemp("manual")
    assert run("demo", cwd=path).returncode == 0
    return path / "demo"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small")
    extract(slides=write_slide(path / "small.svs", section()).parent, out=path / "out")
    return path


@pytest.fixture(autouse=True)
def folder(demo, small, tmp_path, monkeypatch):
    """The demo, and a small slide under the names that the pages use."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(demo, tmp_path / "demo")
    for name in ("slides", "SLIDES", "RESULTS/patches", "JOB/20x_256px_0px_overlap/patches"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        file = "out/patches/small.h5" if "patches" in name else "small.svs"
        shutil.copy(small / file, name)
    for name in ("slides.csv", "RESULTS/process_list_autogen.csv"):
        (tmp_path / name).write_text("slide_id\nsmall.svs\n")
    return tmp_path


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [title.lower().replace("`", "").replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, anchor)


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "features/report.html"),
        ("slides.md", "features/resnet50_trunc/h5_files/small.h5"),
        ("patches.md", "scales/256px_2mpp/resnet50_trunc/h5_files/small.h5"),
        ("vectors.md", "demo/resnet18/vectors/max-by-case_id.h5"),
        ("study.md", "for-qupath/demo_06.geojson"),
        ("looking.md", "demo/report.html"),
        ("training.md", "model/results.html"),
        ("predicting.md", "answer/heatmaps/unseen.png"),
        ("maps.md", "for-qupath/outlines/kinds/demo_06.geojson"),
        ("after-the-run.md", "demo-for-clam/dataset.csv"),
        ("clusters.md", "features/resnet50_trunc/h5_files/small.h5"),
    ],
)
def test_a_pages_commands_leave_their_result(folder, page, result):
    if page == "study.md":
        (folder / "study.toml").write_text(*examples(page, "toml"))
    run_commands(page)
    assert (folder / result).is_file()
    for code in examples(page, "python"):
        exec(code, {})


def test_fetching_weights():
    assert "ready for offline runs" in run_commands("encoders.md")


def test_migrating(folder):
    assert run("export", "demo", "--format", "stamp", "--to", "stamp").returncode == 0
    shutil.move("stamp/resnet18", "THEIR_FEATURES")
    pd.read_csv("stamp/dataset.csv")[["PATIENT", "FILENAME"]].to_csv("slide_table.csv", index=False)
    patients = pd.read_csv("demo/slides/patients.csv")
    patients.rename(columns={"case_id": "PATIENT"}).to_csv("clini_table.csv", index=False)

    run_commands("migrating.md")

    assert len(pd.read_csv("model/predictions.csv")) == 6
    assert (folder / "FEATURES/pt_files/small.pt").is_file()


@pytest.mark.slow
def test_the_snakemake_workflow_passes_over_a_slide_without_tissue(folder):
    shutil.rmtree("slides")
    shutil.copytree("demo/slides", "slides")
    shutil.copytree("demo/resnet18", "features/resnet18")  # so that only the new slide needs work
    for name in ("patches", "contours", "lists"):
        shutil.copytree(f"demo/{name}", f"features/{name}")
    shutil.copy("demo/tiling.json", "features")
    write_slide(folder / "slides/glass.svs", np.full((1024, 1024, 3), 243, np.uint8))
    Path("slides.csv").write_text(Path("slides/slides.csv").read_text() + "glass,case_1,normal\n")
    shutil.copy("slides/patients.csv", folder)
    Path("Snakefile").write_text(*examples("clusters.md", "snakemake"))

    tools = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder)}
    result = subprocess.run([tools / "snakemake", "--cores", "2"], env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert len(pd.read_csv("model/predictions.csv")) == 6
    assert pd.read_csv("model/left_out.csv").slide_id.tolist() == ["glass"]


@pytest.mark.slow
@needs_data
def test_the_kidney_study_gives_the_pages_numbers(folder):
    write_bags(folder / "features", np.load(DATA / "tcga/kidney.npz"))
    shutil.copy(DATA / "tcga/kidney_patients.csv", folder)
    Path("kidney.toml").write_text(*examples("kidney.md", "toml"))

    result = run("run", "kidney.toml")
    assert result.returncode == 0, result.stderr

    estimate = r"(\d\.\d+) \((-?\d\.\d+) to (\d\.\d+)\)"
    pages = Path("paper/results.html").read_text() + Path("external/results.html").read_text()
    computed = np.array(re.findall(estimate, pages), float)
    quoted = np.array(re.findall(estimate, (ROOT / "docs/kidney.md").read_text()), float)
    assert len(quoted) == 10
    for numbers in quoted:
        distances = np.abs(computed - numbers).max(axis=1)
        assert distances.min() < 0.0015, numbers


def test_other_inputs(folder):
    tiny_clip(folder / "clip")
    assert "#SBATCH" in run_commands("other-inputs.md")
    for result in ("cache/dinov2_small/index.json", "embedded/00000.tar", "text/negative_embeds.pth"):
        assert (folder / result).is_file()
    for code in examples("other-inputs.md", "python"):
        exec(code, {})
    assert len(read_jsonl(folder / "mined.jsonl")) == 6
    assert len(read_jsonl(folder / "mined/mined.jsonl")) == 3


def test_the_demos_model_is_right_and_looks_at_the_tumour():
    metrics = {row["metric"]: row["value"] for row in json.loads(Path("demo/model/metrics.json").read_text())}
    brier = metrics.pop("brier")
    assert brier < 0.05
    assert set(metrics.values()) == {1}
    assert pd.read_csv("demo/new/answer/predictions.csv").prediction.tolist() == ["tumour"]

    features = wsi_features.load_features("demo", "demo_06")
    with h5py.File("demo/model/attention/resnet18/demo_06.h5") as h5:
        top = h5["attention"][:].argmax()
    # The drawn tumour is the darkest part of the slide.
    brightness = [np.mean(features.picture(row)) for row in range(len(features.coords))]
    assert brightness[top] < np.percentile(brightness, 25)
    assert len(wsi_features.load_vectors("demo")) == 6


def test_python_api(folder, capsys):
    text = (ROOT / "docs" / "python.md").read_text()
    undocumented = [name for name in wsi_features.__all__ if f"`{name}" not in text]
    assert undocumented == []

    usage, custom_encoder = examples("python.md", "python")
    exec(usage, {})
    assert re.match(r"\[\]\n\(\d+, 512\) .* 0.5\n", capsys.readouterr().out)

    (folder / "own.py").write_text(custom_encoder)
    words = ["--csv", "demo/slides/slides.csv", "--out", "own", "--limit", 1, "--backend", "eager"]
    assert "my_model: 1 done" in run("extract", *words, "--encoder", "own.py:my_model").stdout
