"""The options of the commands for other inputs than slides."""

import argparse

from wsi_features.cli.options import (
    Add,
    add_encoder_options,
    add_image_encoder_options,
    add_redo_changed,
    add_runtime_options,
    add_scratch,
    add_selection,
)
from wsi_features.options import CHOICES, DEFAULT_OUT

_OUT = f"the output folder (default: {DEFAULT_OUT})"


def add_image_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add("--manifest", metavar="FILE", help="JSON, JSON Lines or CSV, with image_path or image_paths (default: all)")
    add("--root", metavar="DIR", help="where the paths start from (default: the manifest's folder)")
    add("--out", metavar="DIR", help=_OUT)
    add_selection(add, "images")
    add_image_encoder_options(parser)
    add_runtime_options(parser)


def add_shard_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add("--src", metavar="DIR", required=True, help="the folder of the shards, or one shard")
    add("--dest", metavar="DIR", required=True, help="the folder for the copies")
    add("--shard-id", metavar="N", type=int, help="only the shard whose name ends in this number")
    add("--key", metavar="NAME", help="call the new member <key>.NAME.npy (default: the encoder's name)")
    add("--image-key", metavar="EXT", help="the ending of the member to embed, if samples have several images")
    add_selection(add, "shards")
    add_redo_changed(add, "shards whose content has changed")
    add_image_encoder_options(parser)
    add_scratch(add_runtime_options(parser), "shards")


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument_group("input and output").add_argument
    add("--jsonl", metavar="FILE", required=True, help="records with prompt, or PLACEHOLDER_prompts and subjects")
    add("--out", metavar="DIR", help=_OUT)
    add_selection(add, "prompts")
    add = add_encoder_options(parser, "hf:REPO or a folder: T5, CLIP, BERT-like, or a FLUX-style pipeline", True)
    add("--pooled-encoder", metavar="NAME", help="another model for the pooled vector")
    add("--max-length", metavar="N", type=int, help="tokens in the sequence (default: 512, or the model's limit)")
    add("--pooling", choices=("mean", "cls"), help="default: CLIP's own; for other models the mean of the real tokens")
    add("--padding", choices=CHOICES["padding"], help="what the model sees (default: masked; for FLUX, attended)")
    add_runtime_options(parser)


def add_mining_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("from embeddings").add_argument
    add("--queries", metavar="PATH", help="a .npy, .pt or .h5 matrix, or the output of images or prompts")
    add("--documents", metavar="PATH", help="the same")
    add("--positives", metavar="FILE", help="each query's document index: .npy, .pt, JSON, or one on each line")
    add = parser.add_argument_group("from a dataset, which --encoder embeds").add_argument
    add("--dataset", metavar="PATH", help="JSON Lines, Parquet or save_to_disk, with query, image and image_filename")
    add("--split", metavar="NAME", help="default: train")
    add_selection(add, "rows")
    add = parser.add_argument_group("result").add_argument
    add("--top-k", metavar="K", type=int, default=100, help="documents to find for each query (default: 100)")
    add("--out", metavar="PATH", help="a JSON Lines file (default: mined.jsonl); for a dataset, a folder (mined)")
    add_encoder_options(parser, "plip, a CLIP-like hf:REPO, or a FILE.py:FUNCTION that returns a DualEncoder")
    add_runtime_options(parser)


INPUTS = {
    "images": (
        add_image_options,
        "Embed loose images, each to a .pt file.",
        "[--manifest FILE] [--root DIR] [--out DIR] [--encoder NAME]... [options]",
    ),
    "shards": (
        add_shard_options,
        "Copy WebDataset shards, adding an embedding to every sample.",
        "--src DIR --dest DIR [--encoder NAME]... [options]",
    ),
    "prompts": (
        add_prompt_options,
        "Embed texts, each to a .pth file.",
        "--jsonl FILE --encoder NAME [--out DIR] [options]",
    ),
}
