#!/usr/bin/env python3
"""`python run_extract.py ARGS` is `wsi-features extract ARGS`."""

import sys

from wsi_features.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["extract", *sys.argv[1:]]))
