import io
import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision import transforms

from tests.inputs import embed, encoded, write_files, write_jsonl
from tests.support import as_arguments, extract, hub_file, model, relative_distance, run, tissue
from wsi_features.base.errors import ItemError, RunError
from wsi_features.base.options.extracting import Images, Models
from wsi_features.extraction.pictures import decode_picture
from wsi_features.other_inputs.images.manifests import read_manifest
from wsi_features.other_inputs.images.source import ImageSource
from wsi_features.store.folder import OutputFolder

PIXELS = tissue(60, 40)
PNG = encoded(PIXELS)


def test_token_grids_are_those_of_transformers(tmp_path):
    import transformers

    hub_file("facebook/dinov2-small")
    pictures = {"a/wide.png": tissue(400, 260, 1), "tall.png": tissue(230, 517, 2)}
    root = write_files(tmp_path / "in", {name: encoded(pixels) for name, pixels in pictures.items()})

    embed("images", "dinov2_small", root=root, out=tmp_path, pooling="tokens", store_dtype="float16")

    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    network = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    for name, pixels in pictures.items():
        with torch.no_grad():
            wanted = network(**processor(Image.fromarray(pixels), return_tensors="pt")).last_hidden_state[0, 1:]
        got = torch.load(tmp_path / "dinov2_small" / f"{name}.pt", weights_only=True, mmap=True)
        assert got.shape == (256, 384)
        assert got.dtype == torch.float16
        assert got.untyped_storage().nbytes() == 256 * 384 * 2  # no view of a whole batch was saved
        assert relative_distance(got.float().numpy(), wanted.numpy()) < 0.01


def test_an_encoder_without_a_crop_gets_the_central_square(tmp_path):
    pixels = tissue(300, 90)
    pixels[:, :80] = 0
    root = write_files(tmp_path / "in", {"a.png": encoded(pixels)})

    embed("images", model("small"), root=root, out=tmp_path)

    preprocess = transforms.Compose(
        [
            transforms.Resize(32, Image.BICUBIC),
            transforms.CenterCrop(32),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    wanted = torch.nn.functional.adaptive_avg_pool2d(preprocess(Image.fromarray(pixels)), 2).flatten()
    torch.testing.assert_close(torch.load(tmp_path / "small" / "a.png.pt"), wanted, atol=2e-3, rtol=0)


def test_an_encoder_that_does_not_resize_takes_mixed_sizes(tmp_path):
    pictures = {f"{number}.png": tissue(20 + 3 * (number // 2), 20, number) for number in range(10)}
    root = write_files(tmp_path / "in", {name: encoded(pixels) for name, pixels in pictures.items()})

    embed("images", model("unresized"), root=root, out=tmp_path, backend="auto")

    for name, pixels in pictures.items():
        np.testing.assert_allclose(torch.load(tmp_path / "unresized" / f"{name}.pt"), pixels.mean((0, 1)) / 255, 1e-4)


def test_grey_deep_palette_and_alpha_pictures():
    grey = PIXELS[..., 0]
    deep = grey.astype(np.uint16) * 257
    for data in (encoded(grey), encoded(deep), encoded(deep, "TIFF"), encoded((grey / 255).astype("f4"), "TIFF")):
        np.testing.assert_array_equal(decode_picture(data).pixels, np.dstack([grey] * 3))
    for values in (255 - grey, 65_535 - deep):
        file = io.BytesIO()
        tifffile.imwrite(file, values, photometric="miniswhite")
        np.testing.assert_array_equal(decode_picture(file.getvalue()).pixels[..., 1], grey)

    palette = Image.fromarray(PIXELS).quantize(16)
    np.testing.assert_array_equal(decode_picture(encoded(palette)).pixels, palette.convert("RGB"))
    is_transparent = np.asarray(palette) == 3
    assert (decode_picture(encoded(palette, transparency=3)).pixels[is_transparent] == 255).all()

    rgba = np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 51]]], np.uint8)
    assert decode_picture(encoded(rgba)).pixels.tolist() == [[[200, 0, 0], [255] * 3, [204] * 3]]  # laid on white

    cmyk = encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG", quality=98)
    assert np.abs(decode_picture(cmyk).pixels - PIXELS.astype(int)).max() < 9


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turn"), [(6, lambda a: np.rot90(a, -1)), (8, np.rot90), (2, np.fliplr)])
def test_exif_orientation(kind, orientation, turn):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    got = decode_picture(encoded(PIXELS, kind, exif=exif, lossless=True)).pixels
    unturned = decode_picture(encoded(PIXELS, kind, lossless=True)).pixels
    np.testing.assert_array_equal(got, turn(unturned))


def test_what_pillow_would_fill_in_or_clip_is_refused():
    jpeg = encoded(tissue(300, 300), "JPEG")
    ends_early = jpeg[: len(jpeg) // 2] + b"\xff\xd9"
    too_bright = encoded(np.full((4, 4), 900, "f4"), "TIFF")
    too_narrow = encoded(tissue(900, 2))
    for data in (ends_early, PNG[:-200], b"", too_bright, too_narrow):
        with pytest.raises(ItemError):
            decode_picture(data)


def test_the_summary_and_what_a_changed_list_costs(tmp_path):
    root = write_files(tmp_path / "in", {"a/b.png": PNG, "c.png": PNG, "bad.png": b"text", "../secret.png": PNG})
    records = [
        {"image_path": "a/b.png"},
        {"image_paths": ["./a//b.png", str(root / "c.png"), "bad.png"]},
        {"image_paths": ["../secret.png", "gone.png", "x" * 300]},
        {"report": "text only"},
    ]
    out = tmp_path / "deep" / "out"
    options = {"manifest": write_jsonl(tmp_path / "m.jsonl", records), "root": root, "out": out}

    result = run("images", *as_arguments(options | {"encoder": model("means"), "backend": "eager"}))
    assert result.returncode == 1
    assert "means: 2 embedded, 0 skipped as already done, 4 failed" in result.stdout
    assert "bad.png: It is not an image" in result.stdout
    assert "../secret.png: It lies outside" in result.stdout
    assert "1 of the 4 records name no image" in result.stderr
    assert sorted(tmp_path.rglob("*.pt")) == [out / "means/a/b.png.pt", out / "means/c.png.pt"]

    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    write_files(moved, {"0.png": PNG, "bad.png": PNG})
    (outcome,), _ = embed("images", root=moved, out=out)
    assert outcome.embedded == 2
    assert outcome.patches == 4
    index = json.loads((out / "means" / "index.json").read_text())
    assert list(index.items())[:2] == [("0.png", "0.png.pt"), ("bad.png", "bad.png.pt")]
    assert len(index) == 4


def test_the_index_follows_a_list_that_is_only_reordered(tmp_path):
    write_files(tmp_path, {"a.png": PNG, "b.png": PNG})
    for names in (["a.png", "b.png"], ["b.png", "a.png"]):
        embed("images", manifest=write_jsonl(tmp_path / "m.jsonl", [{"image_paths": names}]), out=tmp_path)
        assert list(json.loads((tmp_path / "means" / "index.json").read_text())) == names


def test_an_image_that_changed_behind_its_date_is_embedded_again(tmp_path):
    root = write_files(tmp_path / "in", {"a.bmp": encoded(PIXELS, "BMP"), "b.bmp": encoded(PIXELS, "BMP")})
    embed("images", root=root, out=tmp_path)

    status = (root / "a.bmp").stat()
    (root / "a.bmp").write_bytes(encoded(255 - PIXELS, "BMP"))
    os.utime(root / "a.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    outcomes, _ = embed("images", [model("means"), model("small")], root=root, out=tmp_path)

    assert [outcome.embedded for outcome in outcomes] == [1, 2]
    assert not torch.equal(torch.load(tmp_path / "means/a.bmp.pt"), torch.load(tmp_path / "means/b.bmp.pt"))


def test_a_file_knows_its_recipe_even_if_the_folder_has_lost_its_own(tmp_path):
    embed("images", root=write_files(tmp_path / "in", {"a.png": PNG}), out=tmp_path)
    (tmp_path / "means" / "recipe.json").unlink()
    embed("images", root=tmp_path / "in", out=tmp_path, store_dtype="float16")
    assert torch.load(tmp_path / "means" / "a.png.pt").dtype == torch.float16


def test_slides_and_images_do_not_share_an_encoders_folder(cohort, tmp_path):
    embed("images", root=write_files(tmp_path / "in", {"a.png": PNG}), out=cohort["out"])
    with pytest.raises(RunError, match="holds features of images"):
        extract(**cohort)
    assert "this command is for slides" in run("report", cohort["out"]).stderr


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write_files(tmp_path / "in", {"a/1.PNG": PNG, "a/._1.PNG": b"", "../far/2.png": PNG})
    (root / "a" / "up").symlink_to(root)
    (root / "far").symlink_to(tmp_path / "far")

    source = ImageSource(Images(root=root), Models((model("means"),)), OutputFolder(root), None, print)

    assert source.units()[0].names == ["a/1.PNG", "far/2.png"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", '[{"image_path": "a.png"},\n {"image_paths": ["b.png", "c.png"]}]'),
        ("m.json", '{"v": 1, "train": [{"image_path": ["a.png", "b.png"]}], "test": [{"image_path": "c.png"}]}'),
        ("m.json", '{"7": {"image_path": "a.png"}, "8": {"image_paths": ["b.png", "c.png"]}}'),
        ("m.jsonl", '\ufeff{"image_path": "a.png"}\r\n\r\n{"image_path": "b.png", "image_paths": ["c.png"]}'),
        ("m.csv", "label;Image Path\n1;a.png\n2;b.png\n3;c.png\n"),
        ("m.csv", "image_paths\n\"['a.png', 'b.png']\"\nc.png\n"),
        ("m.txt", "a.png\nb.png\nc.png\n"),
    ],
)
def test_forms_of_manifest(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [path for record in read_manifest(tmp_path / name) for path in record] == ["a.png", "b.png", "c.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"image_path": "a.png"}\n{"image_path": "b', "line 2: this is not valid JSON"),
        ('{"image_path": 7}', "line 1: image_path is neither"),
        ('{"picture": "a.png"}', "names no image"),
        ('{"image_path": "elsewhere.png"}', "None of the images exists"),
    ],
)
def test_a_wrong_manifest_stops_the_run(tmp_path, text, message):
    (tmp_path / "m.jsonl").write_text(text)
    with pytest.raises(RunError, match=message):
        embed("images", manifest=tmp_path / "m.jsonl", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "in", "\0", "\ud800", "b.png"]), min_size=1).map("".join))
def test_no_path_leaves_the_output(tmp_path_factory, text):
    root = write_files(tmp_path_factory.getbasetemp() / "in", {"b.png": PNG})
    manifest = write_jsonl(root / "m.jsonl", [{"image_paths": ["b.png", text]}])
    source = ImageSource(Images(manifest), Models((model("means"),)), OutputFolder(root), None, print)
    for name in source.units()[0].names:
        file = source.file(name)
        if file:
            assert os.path.normpath(os.path.join("/out", file)).startswith("/out/")  # noqa: PTH118
