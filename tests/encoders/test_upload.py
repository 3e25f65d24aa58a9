"""Patches that a device cuts from their tiles are those that the CPU cuts."""

import gc
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_features.base.buffers import BufferPool
from wsi_features.base.errors import ItemError
from wsi_features.base.jpeg import decode_jpeg
from wsi_features.base.mosaic import Cutout, Mosaic, patches_of
from wsi_features.base.pixels import Picture
from wsi_features.encoders.backends.shipment import pack
from wsi_features.encoders.backends.upload import Upload
from wsi_features.encoders.preprocessing import Preprocessing, Unresized
from wsi_features.slides.readers.decoding.tiles import StoredTiles, TiledLevel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PICTURE = np.random.default_rng(0).integers(0, 256, (90, 150, 3), np.uint8)


def level_of(tile_width, tile_height, damaged=None):
    """Return PICTURE as a level with tiles of that size. The tile with the index `damaged` does not decode."""
    columns = math.ceil(150 / tile_width)
    rows = math.ceil(90 / tile_height)

    def decode(_, index):
        if index == damaged:
            raise ValueError("Corrupt JPEG")
        row, column = divmod(index, columns)
        return PICTURE[row * tile_height :, column * tile_width :][:tile_height, :tile_width]

    sizes = np.ones(columns * rows)
    return TiledLevel(StoredTiles(150, 90, tile_width, tile_height, 3, sizes, lambda _: (), decode))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 30))
def test_any_mixture_of_cutouts_and_arrays_arrives_in_order(data, size):
    tile_side = st.integers(4, 64)
    levels = [level_of(data.draw(tile_side), data.draw(tile_side)) for _ in range(2)]
    lefts = st.lists(st.integers(0, 150 - size), min_size=1, max_size=5).map(sorted)
    strips = data.draw(st.lists(st.tuples(st.integers(0, 1), lefts, st.integers(0, 90 - size)), min_size=1, max_size=5))
    corners = []
    for _, xs, top in strips:
        corners += [(x, top) for x in xs]
    for level in levels:  # so that the strips share tiles
        level.expect(np.array(corners), np.array(size))

    cutouts = []
    for level_number, xs, top in strips:
        cutouts += patches_of(levels[level_number].read_mosaic(xs, top, size, size))
    expected = [PICTURE[y : y + size, x : x + size] for x, y in corners]
    chosen = data.draw(st.lists(st.tuples(st.integers(0, len(cutouts) - 1), st.booleans()), min_size=1, max_size=12))
    items = [np.asarray(cutouts[number]) if on_cpu else cutouts[number] for number, on_cpu in chosen]

    batch = Upload(DEVICE)(items)
    assert batch.is_contiguous()
    np.testing.assert_array_equal(batch.cpu().numpy(), [expected[number] for number, _ in chosen])


def test_tiles_travel_without_a_copy_and_once_each():
    level = level_of(16, 16)
    level.expect(np.array([(x, y) for y in (5, 25) for x in range(3, 123, 20)]), np.array(20))
    mosaics = [level.read_mosaic(range(3, 123, 20), top, 20, 20) for top in (5, 25)]

    shipment = pack([*patches_of(mosaics[0]), *patches_of(mosaics[1])])
    assert not len(shipment.copied)
    assert sum(len(block) for block in shipment.plan.blocks) == 3 * 8  # the rows and columns of tiles under them
    assert np.shares_memory(shipment.plan.blocks[0], mosaics[0].tiles[0].block)


def test_wide_tiles_under_few_patches_are_cut_by_the_cpu():
    def prepared(level):
        strip = level.read_mosaic([0, 16], 0, 16, 16)
        return patches_of(Unresized(Preprocessing()).prepare(Picture(strip, (16, 16))))[1]

    assert isinstance(prepared(level_of(16, 16)), Cutout)
    np.testing.assert_array_equal(prepared(level_of(150, 16)), PICTURE[:16, 16:32])
    assert isinstance(prepared(level_of(150, 16)), np.ndarray)


def test_a_damaged_tile_never_shows_what_its_memory_held_before():
    level = level_of(16, 16, damaged=1)
    level.expect(np.array([(0, 0), (16, 0)] * 2), np.array(16))
    for _ in range(2):
        with pytest.raises(ItemError, match="Tile 1 is damaged"):
            level.read_mosaic([0, 16], 0, 16, 16)
    assert isinstance(level.read_mosaic([32, 48], 0, 16, 16), Mosaic)


def test_a_jpeg_of_another_size_leaves_the_target_alone():
    import imagecodecs

    stream = imagecodecs.jpeg8_encode(PICTURE[:16, :32].copy())
    fitting = np.zeros((16, 32, 3), np.uint8)
    assert decode_jpeg(stream, target=fitting) is fitting
    np.testing.assert_array_equal(fitting, imagecodecs.jpeg8_decode(stream))

    turned = np.zeros((32, 16, 3), np.uint8)
    np.testing.assert_array_equal(decode_jpeg(stream, target=turned), fitting)
    assert not turned.any()


def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone():
    allocated = []

    def allocate(size):
        allocated.append(size)
        return np.empty(size, np.uint8)

    pool = BufferPool(allocate)
    view = torch.from_numpy(pool.empty((4, 100))[2:].swapaxes(0, 1))
    gc.collect()
    other = pool.empty((4, 100))
    assert not np.shares_memory(view.numpy(), other)

    del view
    pool.empty((5, 100))
    assert allocated == [512, 512]
