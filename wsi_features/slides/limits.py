"""Limits well above real use. Input past them is refused at once, before it can exhaust memory or time."""

MAX_LIST_BYTES = 256 << 20
MAX_LIST_ROWS = 1_000_000
MAX_SHEET_ROWS = 1_048_576  # Excel's own
MAX_SHEET_CELLS = 20_000_000  # with the blank ones to the left of a stored cell
MAX_SLIDE_SIDE = 4_000_000  # 20 cm at the finest plausible resolution
MAX_PATCHES = 10_000_000
MAX_READ_SIZE = 8192
MAX_PIXELS_AT_ONCE = 150_000_000  # a PNG, a JPEG or one compressed TIFF strip is decoded whole
MAX_UNPYRAMIDED_PIXELS = 40_000_000_000  # finding tissue reads all of the coarsest level

CONVERT = "Convert it to a tiled pyramid: vips tiffsave IN OUT.tif --tile --pyramid --bigtiff --compression jpeg --Q 90"
