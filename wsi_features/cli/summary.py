"""What is printed at the end of a run."""

from rich.console import Console
from rich.text import Text

from wsi_features.api.tally import Tally
from wsi_features.base.wording import duration, plural
from wsi_features.cli.text import counted, print_group, print_totals, print_troubles
from wsi_features.engine.events import Planned, Receipt, Words


def print_summary(out: Console, tally: Tally, seconds: float, more: str) -> None:
    outcomes, words = list(tally.outcomes.values()), tally.plan.words
    print_group(out, "Worth a look", "yellow", [(note.about, note.text, "") for note in tally.doubts], "")
    if words.item == Words().item:
        print_troubles(out, outcomes, more)
    else:
        failures = [(item.id, item.reason, item.remedy) for item in outcomes if item.state == "failed"]
        losses = [(name, reason, "") for item in outcomes if isinstance(item, Receipt) for name, reason in item.losses]
        if words.unit:
            print_group(out, "Kept without an embedding", "yellow", losses, "", limit=None)
        print_group(out, "Failed", "red", failures if words.unit else failures + losses, "", limit=None)
    out.print()
    if words.unit:
        print_totals(out, outcomes, words.item)
    else:
        _print_item_totals(out, tally)
    rate = f" ({tally.rate:,.0f} {plural(words.item)}/s while running)" if tally.rate else ""
    out.print(f"This run: {counted(tally.embedded, words.item)} in {duration(seconds)}{rate}.")
    if tally.embedded and (total := sum(max(spent, 0) for spent in tally.spent.values())):
        stage, spent = tally.spent.most_common(1)[0]
        out.print(f"Bottleneck: {stage} ({spent / total:.0%} of the waiting). {_advice(stage, tally.plan)}")


def _advice(stage: str, plan: Planned) -> str:
    if stage == "writing":
        return "Put --out on faster storage, or raise --checkpoint-seconds."
    if stage == "model" and plan.on_gpu:
        return "For more speed use more or faster GPUs, a lower --precision, or a smaller encoder."
    if stage == "model":
        return "It ran on the CPU. For more speed use a GPU, more cores, a lower --precision, or a smaller encoder."
    cores = "Give each GPU more CPU cores" if plan.on_gpu else "Give it more CPU cores"
    storage = "faster storage (see --scratch)" if plan.words.unit else "faster storage"
    return f"{cores} (more --workers if they sit idle), or {storage}."


def _print_item_totals(out: Console, tally: Tally) -> None:
    for encoder in tally.plan.encoders:
        outcomes = [item for item in tally.outcomes.values() if item.encoder == encoder]
        present = sum(item.patches for item in outcomes)
        embedded = min(tally.written[encoder], present)
        failed = sum(tally.plan.weights[item.id] - item.patches for item in outcomes)
        out.print(
            Text.assemble(
                (encoder, "bold"),
                ": ",
                (f"{embedded:,} embedded", "green"),
                f", {present - embedded:,} skipped as already done, ",
                (f"{failed:,} failed", "red" if failed else ""),
            )
        )
