"""Which options each command's help shows."""

_SLIDES = "--csv --slides --out --encoder"
_EMBEDDING = "--encoder --weights --device --batch-size --limit --overwrite"
_SLURM = "--workers --partition --gpus --time --dry-run"

# What --help lists: about a dozen that a newcomer needs. A command that is not here lists all of its options.
FIRST = {
    "extract": f"{_SLIDES} --weights --bags --mpp --patch-size --sample --device --limit --overwrite",
    "check": f"{_SLIDES} --weights --bags --mpp --patch-size --device --limit --measure --json",
    "tile": f"{_SLIDES} --mpp --patch-size --overlap --tissue --min-tissue --annotations --limit --overwrite",
    "submit": f"{_SLIDES} --weights --bags --cpus {_SLURM}",
    "aggregate": "--with --by --encoder --weights --csv --where --device --overwrite",
    "map": "--name --learn --clusters --text --from --rename --encoder --csv --where --overwrite",
    "train": "--label --time --event --to --csv --clinical --patient-column --where --encoder --model --folds"
    " --overwrite",
    "predict": "--to --csv --clinical --patient-column --where --encoder --model --weights --mpp --quick --device",
    "export": "--format --to --encoder --model --csv --clinical --where --slides",
    "images": f"--manifest --root --out {_EMBEDDING}",
    "shards": f"--src --dest --key {_EMBEDDING}",
    "prompts": f"--jsonl --out --max-length {_EMBEDDING}",
    "submit images": f"--manifest --root --out --encoder --weights {_SLURM}",
    "submit shards": f"--src --dest --key --encoder --weights {_SLURM}",
    "submit prompts": f"--jsonl --out --max-length --encoder --weights {_SLURM}",
    "mine": "--queries --documents --positives --dataset --encoder --weights --top-k --out --device --overwrite",
}

# What no help lists. `tile` accepts extract's options, so that one command line serves both, but these act only on
# embedding, or leave nothing to tile. `status` and `verify` accept a choice of patches only to say why it does not
# apply.
HIDDEN = {
    "tile": "--no-pt --max-bad-patches --precision --store-dtype --pooling --trust-remote-code --max-patches --sample"
    " --transparent --stain --icc --fast-pixels --half-size --backend --batch-size --compile --no-compile"
    " --data-parallel --checkpoint-seconds --bags --tiles --tile-pattern",
    "status": "--inside --outside",
    "verify": "--inside --outside",
}
