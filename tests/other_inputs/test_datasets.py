"""The whole job, from a dataset to a dataset."""

import os
import shutil
import signal
import sys

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from tests.inputs import encoded, read_jsonl, tiny_clip, write_files, write_jsonl
from tests.support import model, run, running, tissue, wait_until, work_files
from wsi_features.base.errors import RunError
from wsi_features.cli.main import main
from wsi_features.other_inputs.mining.corpus import Corpus
from wsi_features.other_inputs.mining.formats import open_dataset

COLOURS = np.random.default_rng(0).integers(0, 256, (300, 3))


def query_colour(row_number):
    return COLOURS[(row_number * 7) % 300]


def colour_rows(document_count):
    """Make two queries for each document. A document is a plain picture, and a query a colour in words."""
    return [
        {
            "query": " ".join(str(level) for level in query_colour(number)),
            "image": encoded(Image.new("RGB", (9, 7), tuple(COLOURS[number // 2]))),
            "image_filename": f"page {number // 2}",
            "source": number,
        }
        for number in range(2 * document_count)
    ]


def as_jsonl(folder, rows):
    write_files(folder, {f"{row['image_filename']}.png": row["image"] for row in rows})
    return write_jsonl(folder / "d.jsonl", [row | {"image": f"{row['image_filename']}.png"} for row in rows])


def as_arrow(rows):
    return datasets.Dataset.from_list([row | {"image": {"bytes": row["image"], "path": None}} for row in rows])


def assert_equal_to_brute_force(mined, documents, rows, k):
    assert [row["image_filename"] for row in documents] == [row["image_filename"] for row in rows[::2]]
    assert [row["source"] for row in mined] == [row["source"] for row in rows]
    for number, row in enumerate(mined):
        positive = number // 2
        scores = COLOURS[: len(documents)] @ query_colour(number)
        top = np.argsort(-scores, kind="stable")[:k].tolist()
        assert row["positive_passages"] == [positive]
        assert row[f"gold_in_top_{k}"] == (positive in top)
        assert row["negative_passages"] == [index for index in top if index != positive]
        assert "image" not in row


def test_clip_gives_the_ranking_of_transformers_and_an_unreadable_page_is_left_out(tmp_path):
    import transformers

    clip = tiny_clip(tmp_path / "clip")
    pages = [tissue(50 + number, 40, number) // (1 + number % 3) for number in range(9)]
    rows = [
        {"query": f"{number} cats", "image": encoded(page), "image_filename": f"p{number}"}
        for number, page in enumerate(pages)
    ]
    rows[4]["query"] = None
    path = as_jsonl(tmp_path / "in", [{"query": "lost", "image": b"junk", "image_filename": "bad"}, *rows])

    result = run("mine", "--dataset", path, "--encoder", f"hf:{clip}", "--top-k", 4, "--backend", "eager", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "bad: It is not an image" in result.stdout, result.stderr

    queries = [row["query"] for row in rows if row["query"]]
    inputs = transformers.AutoTokenizer.from_pretrained(clip)(queries, padding=True, return_tensors="pt")
    inputs |= transformers.AutoImageProcessor.from_pretrained(clip)(pages, return_tensors="pt")
    with torch.no_grad():
        scores = transformers.CLIPModel.from_pretrained(clip)(**inputs).logits_per_text
    tops = scores.topk(4).indices.tolist()

    mined = read_jsonl(tmp_path / "mined/mined.jsonl")
    positives = [0, 1, 2, 3, 5, 6, 7, 8]  # page 4 has no query
    for row, query, top, positive in zip(mined, queries, tops, positives, strict=True):
        assert row["query"] == query
        assert row["positive_passages"] == [positive]
        assert row["negative_passages"] == [index for index in top if index != positive]
    documents = read_jsonl(tmp_path / "mined/documents.jsonl")
    np.testing.assert_array_equal(Image.open(documents[8]["image"]), pages[8])


def test_arrow_formats_come_back_as_they_came_and_share_the_cache(tmp_path):
    rows = colour_rows(40)
    dataset = as_arrow(rows).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "disk")
    dataset.to_parquet(tmp_path / "d.parquet")

    def read_folder(name):
        return datasets.load_from_disk(tmp_path / "mined" / name)

    def read_parquet(name):
        return datasets.Dataset.from_parquet(f"{tmp_path}/mined/{name}.parquet", cache_dir=tmp_path)

    for name, read, counts in (
        ("disk", read_folder, "40 embedded, 0 skipped"),
        ("d.parquet", read_parquet, "0 embedded, 40 skipped"),
    ):
        result = run("mine", "--dataset", name, "--encoder", model("colours"), "--top-k", 9, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert counts in result.stdout, result.stderr
        assert_equal_to_brute_force(read("mined"), read("documents"), rows, 9)
        assert read("documents")[3]["image"].getpixel((0, 0)) == tuple(COLOURS[3])


def test_after_a_kill_two_runs_at_once_finish_it(tmp_path):
    rows = colour_rows(300)
    out = tmp_path / "out"
    arguments = ["mine", "--dataset", as_jsonl(tmp_path / "in", rows), "--encoder", model("colours"), "--out", out]

    with running(*arguments, env={"TEST_ROW_SECONDS": "0.02"}) as process:
        wait_until(lambda: any(out.glob("embeddings/documents/**/*.pt")))
        os.killpg(process.pid, signal.SIGKILL)
    assert not (out / "mined.jsonl").exists()

    with running(*arguments) as first, running(*arguments) as second:
        outputs = [process.communicate(timeout=120)[0] for process in (first, second)]
        assert [first.returncode, second.returncode] == [0, 0], outputs
    assert_equal_to_brute_force(read_jsonl(out / "mined.jsonl"), read_jsonl(out / "documents.jsonl"), rows, 100)
    assert work_files(out) == []


def test_a_missing_column_and_the_missing_extra_are_named(tmp_path, monkeypatch):
    datasets.Dataset.from_dict({"query": ["a"], "image": ["b"]}).to_parquet(tmp_path / "d.parquet")
    with pytest.raises(RunError, match="has no image_filename"):
        open_dataset(tmp_path / "d.parquet", None)

    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(RunError, match=r"\[datasets\]"):
        open_dataset(tmp_path / "d.parquet", None)


@pytest.mark.parametrize("name", ["documents", "mined"])
def test_only_its_own_results_are_replaced(tmp_path, capsys, name):
    as_arrow(colour_rows(2)).save_to_disk(tmp_path / "disk")
    words = ["mine", "--dataset", f"{tmp_path}/disk", "--encoder", model("colours"), "--out", f"{tmp_path}/out"]

    notes = write_files(tmp_path / "out" / name, {"notes.txt": b"precious"}) / "notes.txt"
    assert main(words) == 2
    assert "not an earlier result" in capsys.readouterr().err
    assert notes.exists()

    shutil.rmtree(notes.parent)
    assert run(*words).returncode == 0

    shutil.rmtree(tmp_path / "out/.wsi-features")  # as the first release left it
    Corpus(open_dataset(tmp_path / "disk", None), tmp_path / "out").close()  # which adopts those results
    notes.write_bytes(b"precious")
    assert main(words) == 2
    assert notes.exists()


def test_a_file_that_is_no_result_is_not_replaced_by_one(tmp_path):
    vectors = tmp_path / "v.npy"
    np.save(vectors, np.eye(2))
    (tmp_path / "p.txt").write_text("0\n1\n")
    out = write_jsonl(tmp_path / "mined.jsonl", [{"query": "mine"}])
    words = ["mine", f"--queries={vectors}", f"--documents={vectors}", f"--positives={tmp_path}/p.txt", f"--out={out}"]

    assert main(words) == 2
    assert read_jsonl(out) == [{"query": "mine"}]

    out.unlink()
    assert main(words) == 0
    assert main([*words, "--top-k=1"]) == 0  # an earlier result is replaced
