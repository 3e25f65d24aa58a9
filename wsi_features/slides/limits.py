"""Limits well above real use. Input past them is refused at once, before it can exhaust memory or time."""

MAX_SLIDE_SIDE = 4_000_000  # 20 cm at the finest plausible resolution
MAX_PATCHES = 10_000_000
MAX_READ_SIZE = 8192
MAX_UNPYRAMIDED_PIXELS = 40_000_000_000  # finding tissue reads all of the coarsest level

CONVERT = "Convert it to a tiled pyramid: vips tiffsave IN OUT.tif --tile --pyramid --bigtiff --compression jpeg --Q 90"
