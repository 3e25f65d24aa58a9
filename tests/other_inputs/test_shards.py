import io
import os
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from tests.inputs import embed, encoded, read_tar, samples, write_tar
from tests.support import as_arguments, hub_file, model, peak_megabytes, relative_distance, run, tissue
from wsi_features.base.errors import RunError


def copy(tmp_path, encoder=None, **options):
    """Copy the shards of `src` to `dest` with their embeddings, and return the outcomes."""
    folders = {"src": tmp_path / "src", "dest": tmp_path / "dest"}
    outcomes, _ = embed("shards", encoder, **folders | options)
    return outcomes


def test_webdataset_reads_the_embeddings_of_transformers(tmp_path):
    import transformers

    hub_file("facebook/dinov2-small")
    (tmp_path / "src").mkdir()
    with webdataset.TarWriter(str(tmp_path / "src" / "0.tar")) as writer:
        for number, size in enumerate([(400, 260), (230, 517)]):
            writer.write({"__key__": f"x.y/{number}", "jpg": encoded(tissue(*size), "JPEG"), "json": {"n": number}})

    copy(tmp_path, "dinov2_small")

    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    network = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    read = list(webdataset.WebDataset(str(tmp_path / "dest" / "0.tar"), shardshuffle=False).decode("pil"))
    assert [sample["json"] for sample in read] == [{"n": 0}, {"n": 1}]
    for sample in read:
        with torch.no_grad():
            wanted = network(**processor(sample["jpg"], return_tensors="pt")).pooler_output.numpy()
        assert relative_distance(sample["dinov2_small.npy"][None], wanted) < 0.003
    assert sorted(os.listdir(tmp_path / "dest")) == [".wsi-features", "0.tar"]  # noqa: PTH208


def test_all_else_is_kept_byte_for_byte_and_bad_samples_are_reported(tmp_path):
    picture = encoded(tissue(40, 30))
    long_key = "é" * 120
    members = {
        "README": b"r",
        "a.mask.png": b"m",
        "a.png": picture,
        "a.txt": b"",
        "b.png": b"junk",
        "c.txt": b"t",
        f"{long_key}.PNG": picture,
        "__meta__/x.json": b"{}",
    }
    source = write_tar(tmp_path / "src" / "0.tar", members)
    options = {"src": source.parent, "dest": tmp_path / "dest", "encoder": model("means"), "key": "emb"}

    for _ in range(2):  # a run that skips the shard reports them too
        result = run("shards", *as_arguments(options), "--backend", "eager")
        assert result.returncode == 0
        assert "0.tar: b: It is not an image" in result.stdout
        assert "0.tar: c: It has no image" in result.stdout
        assert "2 samples" in result.stdout

    data = bytearray((tmp_path / "dest" / "0.tar").read_bytes())
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        names = archive.getnames()
        for member in reversed(archive.getmembers()):
            if member.name.endswith(".emb.npy"):
                del data[member.offset : member.offset_data + 512]  # its header, and its one block
    assert names[3:5] == ["a.txt", "a.emb.npy"]
    assert names[-2] == f"{long_key}.emb.npy"
    assert data.rstrip(b"\0") == source.read_bytes().rstrip(b"\0")


def test_two_encoders_gzip_scratch_and_a_choice_of_image(tmp_path):
    dark = encoded(Image.new("RGB", (9, 9), (0, 0, 0)))
    light = encoded(Image.new("RGB", (9, 9), (255, 255, 255)))
    write_tar(tmp_path / "src" / "0.tar.gz", {"a.left.png": dark, "a.right.png": light}, "w:gz")

    (outcome,) = copy(tmp_path)
    assert outcome.state == "failed"
    assert "--image-key" in outcome.reason

    outcomes = copy(tmp_path, [model("unresized"), model("small")], image_key="right.png", scratch=tmp_path / "fast")
    assert [outcome.state for outcome in outcomes] == ["done", "done"]
    assert (tmp_path / "dest" / "0.tar.gz").read_bytes()[:2] == b"\x1f\x8b"  # gzip's mark
    members = read_tar(tmp_path / "dest" / "0.tar.gz")
    assert list(members)[2:] == ["a.unresized.npy", "a.small.npy"]
    assert np.load(io.BytesIO(members["a.unresized.npy"])).tolist() == [1, 1, 1]


def test_no_copy_appears_if_one_of_its_encoders_fails(tmp_path):
    write_tar(tmp_path / "src" / "0.tar", {"a.png": encoded(Image.new("RGB", (9, 9)))})
    outcomes = copy(tmp_path, [model("means"), model("nan_for_dark")])
    assert [outcome.state for outcome in outcomes] == ["failed"] * 2
    assert not (tmp_path / "dest" / "0.tar").exists()


@pytest.mark.parametrize("damage", ["cut in a member", "cut between members", "header", "empty"])
def test_a_damaged_shard_fails_alone(tmp_path, damage):
    write_tar(tmp_path / "src" / "good.tar", samples(2))
    path = write_tar(tmp_path / "src" / "bad.tar", samples(6))
    with tarfile.open(path) as archive:
        member = archive.getmembers()[4]
    data = path.read_bytes()
    damaged = {
        "cut in a member": data[: member.offset_data + 9],
        "cut between members": data[: member.offset],
        "header": data[: member.offset] + b"junk" + data[member.offset + 4 :],
        "empty": b"",
    }
    path.write_bytes(damaged[damage])

    outcomes = {outcome.id: outcome for outcome in copy(tmp_path)}

    assert outcomes["good.tar"].state == "done"
    assert "is damaged" in outcomes["bad.tar"].reason
    assert not (tmp_path / "dest" / "bad.tar").exists()


def test_no_copy_that_holds_something_else_is_replaced_unasked(tmp_path):
    write_tar(tmp_path / "src" / "0.tar", samples(2))
    path = write_tar(tmp_path / "dest" / "0.tar", {"mine.txt": b"precious"})
    assert "was not made with means" in copy(tmp_path)[0].reason
    assert list(read_tar(path)) == ["mine.txt"]

    assert copy(tmp_path, overwrite=True)[0].state == "done"
    assert copy(tmp_path, model("small"), overwrite=True)[0].state == "done"
    assert "was not made with means" in copy(tmp_path)[0].reason

    write_tar(tmp_path / "src" / "0.tar", samples(3))
    assert "another shard" in copy(tmp_path, model("small"))[0].reason
    assert "already" in copy(tmp_path, model("small"), src=path, dest=tmp_path / "again")[0].reason

    with pytest.raises(RunError, match="would replace the originals"):
        copy(tmp_path, dest=tmp_path / "src", overwrite=True)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [(["v2-001", "v2-002"], "v2-001"), (["t-0-of-2", "t-1-of-2"], "t-1-of-2"), (["lung", "skin"], "skin")],
)
def test_shard_id(tmp_path, names, chosen):
    for name in names:
        write_tar(tmp_path / "src" / f"{name}.tar", samples(1))
    assert [outcome.id for outcome in copy(tmp_path, shard_id=1)] == [f"{chosen}.tar"]
    with pytest.raises(RunError, match="There is no shard 7"):
        copy(tmp_path, shard_id=7)


def test_memory_does_not_grow_with_the_shard(tmp_path):
    peaks = []
    for size in (1, 300 << 20):
        write_tar(tmp_path / "src" / "0.tar", samples(3) | {"s0_2.video": bytes(size)})
        options = {"src": tmp_path / "src", "dest": tmp_path / "dest", "encoder": model("means"), "backend": "eager"}
        status, _, peak = peak_megabytes("shards", *as_arguments(options), "--overwrite")
        assert status == 0
        peaks.append(peak)

    assert peaks[1] < peaks[0] + 60
