"""Mining from embeddings, against brute force."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.inputs import embed, encoded, read_jsonl, write_files
from tests.support import as_arguments, extract, peak_megabytes, tissue
from wsi_features.cli.main import main
from wsi_features.other_inputs.mining import search
from wsi_features.other_inputs.mining.matrices import Matrix


def brute_force(queries, documents, k):
    scores = np.asarray(queries, np.float64) @ np.asarray(documents, np.float64).T
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]


def expected(queries, documents, positives, k):
    return [
        {
            "positive_passages": [positive],
            "negative_passages": [index for index in top if index != positive],
            f"gold_in_top_{k}": positive in top,
        }
        for top, positive in zip(brute_force(queries, documents, k).tolist(), positives, strict=True)
    ]


def in_memory(values):
    return Matrix("", *values.shape, lambda start, stop: values[start:stop])


def nearest(queries, documents, k, device):
    return list(search.nearest(in_memory(queries), in_memory(documents), k, device, lambda *_: None))


def file_arguments(tmp_path, **options):
    names = {"queries": "q.npy", "documents": "d.npy", "positives": "p.txt", "out": "mined.jsonl"} | options
    return as_arguments({option: tmp_path / name for option, name in names.items()})


def mine(tmp_path, **options):
    return main(["mine", *file_arguments(tmp_path, **options), "--top-k", "5"])


@pytest.fixture
def vectors(tmp_path):
    random = np.random.default_rng(0)
    documents = random.integers(-40, 40, (300, 8)).astype(np.float32)
    queries = documents[:20] + 3
    np.save(tmp_path / "d.npy", documents)
    np.save(tmp_path / "q.npy", queries)
    (tmp_path / "p.txt").write_text("".join(f"{number}\n" for number in range(20)))
    return queries, documents


@given(st.integers(1, 30), st.integers(1, 700), st.integers(1, 150), st.sampled_from([1, 3, 100]), st.booleans())
def test_any_blocking_equals_brute_force_with_its_ties(query_count, document_count, k, spread, ascending):
    random = np.random.default_rng(document_count)
    queries = random.integers(-spread, spread + 1, (query_count, 4)).astype(np.float32)
    documents = random.integers(-spread, spread + 1, (document_count, 4)).astype(np.float32)
    if ascending:
        documents = np.sort(documents, axis=0)

    with mock.patch.multiple(search, _SCORES={"cpu": (7, 128)}, _QUERY_BYTES=9000):
        got = nearest(queries, documents, k, "cpu")

    np.testing.assert_array_equal(got, brute_force(queries, documents, k))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    queries = np.random.default_rng(50).integers(-9, 9, (50, 16)).astype("f4")
    documents = np.random.default_rng(200_001).integers(-9, 9, (200_001, 16)).astype("f4")
    got = nearest(queries, documents, 100, "cuda:0")
    np.testing.assert_array_equal(got, brute_force(queries, documents, 100))


def test_every_form_of_input_gives_the_same_lines(tmp_path, vectors):
    queries, documents = vectors
    wanted = expected(queries, documents, range(20), 5)
    assert {line["gold_in_top_5"] for line in wanted} == {True, False}

    torch.save(torch.tensor(queries).bfloat16(), tmp_path / "q.pt")
    np.save(tmp_path / "d16.npy", np.asfortranarray(documents, ">f2"))
    np.save(tmp_path / "p.npy", np.arange(20))
    np.savetxt(tmp_path / "p.csv", np.arange(20), header="positive")
    (tmp_path / "p.json").write_text(str(list(range(20))))

    for options in (
        {},
        {"queries": "q.pt", "documents": "d16.npy"},
        {"positives": "p.npy"},
        {"positives": "p.csv"},
        {"positives": "p.json"},
    ):
        assert mine(tmp_path, **options) == 0
        assert read_jsonl(tmp_path / "mined.jsonl") == wanted


def test_our_own_outputs_as_input(tmp_path, cohort, capsys):
    extract(**cohort)
    names = [f"{number}.png" for number in range(8)]
    root = write_files(tmp_path / "in", {name: encoded(tissue(9, 9, seed)) for seed, name in enumerate(names)})
    embed("images", root=root, out=tmp_path / "cache")
    queries = torch.load(cohort["out"] / "means" / "pt_files" / "s1.pt")
    documents = torch.stack([torch.load(tmp_path / "cache" / "means" / f"{name}.pt") for name in names])
    (tmp_path / "p.txt").write_text("3.png\n" * len(queries))
    options = {"queries": "out/means/h5_files/s1.h5", "documents": "cache"}

    assert mine(tmp_path, **options) == 0
    assert read_jsonl(tmp_path / "mined.jsonl") == expected(queries, documents, [3] * len(queries), 5)

    (tmp_path / "cache" / "means" / "1.png.pt").unlink()
    assert mine(tmp_path, **options) == 2
    assert "no embedding of '1.png'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.npy", np.ones((20, 7)), "7 dimensions"),
        ("q.npy", np.ones((21, 8)), "20 positives for 21 queries"),
        ("q.npy", np.ones(8), "has the shape (8,)"),
        ("q.npy", np.full((20, 8), 1e37), "overflow"),
        ("d.npy", np.ones((19, 8)), "the positive 19, which is no document"),
        ("d.npy", np.where(np.arange(300)[:, None] == 77, np.nan, np.ones(8)), "Row 77 of"),
    ],
)
def test_wrong_input_is_named_and_leaves_no_file(tmp_path, vectors, capsys, name, content, message):
    np.save(tmp_path / name, content)
    assert mine(tmp_path) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.npy", "p.txt", "q.npy"]


def test_memory_does_not_grow_with_the_documents(tmp_path):
    np.save(tmp_path / "q.npy", np.ones((1, 256), np.float32))
    (tmp_path / "p.txt").write_text("0")

    peaks = []
    for count in (20_000, 400_000):
        np.save(tmp_path / "d.npy", np.ones((count, 256), np.float32))
        status, _, peak = peak_megabytes("mine", *file_arguments(tmp_path))
        assert status == 0
        peaks.append(peak)

    assert peaks[1] < peaks[0] + 60
