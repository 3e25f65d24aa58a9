"""Making images, shards, prompts and tiny text models, and running jobs on them."""

import io
import json
import tarfile
import threading

import torch
from PIL import Image

from tests.support import model, tissue
from wsi_features.engine.events import Note, Outcome
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker

WORDS = [
    "a",
    "the",
    "cat",
    "dog",
    "and",
    "photo",
    "of",
    "tumour",
    *"0123456789",
    *(f"##{digit}" for digit in range(10)),
]


def encoded(pixels, kind="PNG", **options):
    """Return the bytes of a picture's file, from an array or an Image."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            header.mtime = 1_700_000_000.5
            header.uname = "lab"
            archive.addfile(header, io.BytesIO(data))
    return path


def read_tar(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isreg()}


def samples(count, seed=0):
    """Make a shard's members: a picture and a class for each sample."""
    members = {}
    for number in range(count):
        members[f"s{seed}_{number}.png"] = encoded(tissue(30, 24, 1000 * seed + number))
        members[f"s{seed}_{number}.cls"] = b"%d" % number
    return members


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def embed(command, encoder=None, **options):
    """Run a command in this process. Return its outcomes, and its notes as one text."""
    events = []
    encoders = encoder if isinstance(encoder, list) else [str(encoder or model("means"))]
    job = Job.from_options(command, **{"encoders": encoders, "backend": "eager", "device": "cpu"} | options)
    Worker(job, events.append).run(threading.Event())
    notes = "\n".join(event.text for event in events if isinstance(event, Note))
    return [event for event in events if isinstance(event, Outcome)], notes


def tiny_bert(folder):
    import transformers

    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=384, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def tiny_clip(folder):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    special = {"bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    config = transformers.CLIPConfig(
        text_config={"vocab_size": len(tokens), **special, **sizes},
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
        projection_dim=12,
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return folder
