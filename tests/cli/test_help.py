"""The help texts, and the hints after a wrong command, option or value."""

import re

import h5py
import numpy as np
import pytest

import wsi_features
from tests.support import run, tissue, write_slide
from wsi_features.base.spelling import likely_meant
from wsi_features.cli.commands import build_parser
from wsi_features.cli.main import main

COMMANDS = build_parser()[1]
ONLY_FOR_EMBEDDING = (
    "--no-pt --max-bad-patches 0 --precision bf16 --store-dtype float16 --pooling mean --trust-remote-code --sample 1"
    " --transparent black --stain macenko --icc --fast-pixels --half-size --backend eager --batch-size 3 --no-compile"
    " --data-parallel --checkpoint-seconds 1"
)


def flags_in_help(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 0
    return set(re.findall(r"^  (?:-h, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))


def usage_error(capsys, line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_every_flag_of_the_usage_line(capsys, command):
    first = flags_in_help(capsys, command, "--help")
    every = flags_in_help(capsys, command, "--help-all")
    assert first <= every
    most = 18 if first == every else 12  # a command with few options shows them all
    assert len(first) <= most
    assert set(re.findall(r"--[\w-]+", COMMANDS[command].usage or "")) <= first


def test_the_short_help_leads_to_the_rest(capsys):
    assert "--help-all" in COMMANDS["extract"].format_help()
    rest = flags_in_help(capsys, "extract", "--help-all") - flags_in_help(capsys, "extract", "-h")
    assert {"--lease-seconds", "--stain", "--ray", "--csv_path", "--debug"} <= rest


def test_tile_shows_no_option_of_embedding_but_accepts_them_to_no_effect(capsys, tmp_path):
    words = ONLY_FOR_EMBEDDING.split()
    assert not flags_in_help(capsys, "tile", "--help-all") & set(words)

    slide = tmp_path / "slides/a.svs"
    slide.parent.mkdir()
    write_slide(slide, tissue(1024, 1024))
    coords = {}
    for name, more in {"plain": [], "more": words}.items():
        result = run("tile", "--slides", slide.parent, "--out", tmp_path / name, *more)
        assert result.returncode == 0, result.stderr
        with h5py.File(tmp_path / name / "patches/a.h5") as bag:
            coords[name] = bag["coords"][:]

    assert len(coords["plain"]) > 1
    np.testing.assert_array_equal(coords["plain"], coords["more"])


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("extract --encodr x", "did you mean --encoder?"),
        ("extract --cvs x", "did you mean --csv?"),
        ("extract --patch_size=9", "did you mean --patch-size?"),
        ("extract --batchsize 9", "did you mean --batch-size?"),
        ("extract --output x", "did you mean --out?"),
        ("extract --slide x", "did you mean --slides?"),
        ("extract --where age>40", "--where is an option of other commands; see --help-all for this one's"),
        ("extract --label x", "--label is an option of train"),
        ("extract --resume", "see --help-all"),
        ("tile --precison fp32", "see --help-all"),
        ("train x --to y --cv 5", "see --help-all"),
        ("trian", "did you mean train?"),
        ("start", "see --help"),
        ("--csv x", "did you mean extract --csv ...?"),
        ("--label x", "see --help"),
    ],
)
def test_a_hint_is_given_only_where_it_is_plausible(capsys, line, hint):
    assert usage_error(capsys, line).endswith(f"({hint})")


def test_an_unlike_or_ambiguous_name_gets_no_guess():
    assert likely_meant("where", ["workers", "threads"]) is None
    assert likely_meant("patient", ["patient_column", "patient_pattern"]) is None


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("train x --to y --max-error 5%", "--max-error cannot be '5%'.", "Give a number, such as 0.05 for 5%."),
        ("train x --to y --folds 2.5", "--folds cannot be '2.5'.", "Give a whole number."),
        ("train x --to y --model svm", "--model cannot be 'svm'.", "Choose from attention, linear."),
        ("extract --mpp 0,5", "--mpp cannot be '0,5'.", "Give a number."),
        ("extract --target_patch_size big", "--target_patch_size cannot be 'big'.", "Give a whole number."),
        ("submit --cpus many", "--cpus cannot be 'many'.", "Give a whole number."),
        ("prompts --pooling tokens", "--pooling cannot be 'tokens'.", "Choose from mean, cls."),
    ],
)
def test_a_bad_value_gets_a_cause_and_a_remedy(capsys, line, cause, remedy):
    assert main(line.split()) == 2
    assert capsys.readouterr().err.splitlines() == [f"Error: {cause}", remedy]


def test_dir_lists_the_public_api():
    assert [name for name in dir(wsi_features) if not name.startswith("_")] == sorted(wsi_features.__all__)
