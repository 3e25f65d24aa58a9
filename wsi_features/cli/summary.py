"""What is printed at the end of a run."""

from rich.console import Console
from rich.text import Text

from wsi_features.api.tally import Tally
from wsi_features.base.wording import duration, plural
from wsi_features.cli.text import counted, print_group, print_totals, print_troubles
from wsi_features.engine.events import Outcome, Planned, Receipt, Words


def print_summary(out: Console, tally: Tally, seconds: float, more: str) -> None:
    outcomes = list(tally.outcomes.values())
    words = tally.plan.words
    print_group(out, "Worth a look", "yellow", [(note.about, note.text, "") for note in tally.doubts], "")
    if words.item == Words().item:
        print_troubles(out, outcomes, more)
    else:
        _print_item_troubles(out, outcomes, words)
    out.print()
    if words.unit:
        print_totals(out, outcomes, words.item)
    else:
        _print_item_totals(out, tally)
    rate = f" ({tally.rate:,.0f} {plural(words.item)}/s while running)" if tally.rate else ""
    out.print(f"This run: {counted(tally.embedded, words.item)} in {duration(seconds)}{rate}.")
    total = sum(max(spent, 0) for spent in tally.spent.values())
    if tally.embedded and total:
        stage, spent = tally.spent.most_common(1)[0]
        out.print(f"Bottleneck: {stage} ({spent / total:.0%} of the waiting). {_advice(stage, tally.plan)}")


def _print_item_troubles(out: Console, outcomes: list[Outcome], words: Words) -> None:
    """List all that failed of another input than slides."""
    failures = [(outcome.id, outcome.reason, outcome.remedy) for outcome in outcomes if outcome.state == "failed"]
    losses: list[tuple[str, str, str]] = []
    for outcome in outcomes:
        if isinstance(outcome, Receipt):
            losses += [(name, reason, "") for name, reason in outcome.losses]
    if words.unit:
        print_group(out, "Kept without an embedding", "yellow", losses, "", limit=None)
    else:
        failures += losses
    print_group(out, "Failed", "red", failures, "", limit=None)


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
        outcomes = [outcome for outcome in tally.outcomes.values() if outcome.encoder == encoder]
        present = sum(outcome.patches for outcome in outcomes)
        embedded = min(tally.written[encoder], present)
        failed = sum(tally.plan.weights[outcome.id] - outcome.patches for outcome in outcomes)
        out.print(
            Text.assemble(
                (encoder, "bold"),
                ": ",
                (f"{embedded:,} embedded", "green"),
                f", {present - embedded:,} skipped as already done, ",
                (f"{failed:,} failed", "red" if failed else ""),
            )
        )
