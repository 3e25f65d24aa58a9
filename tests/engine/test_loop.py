"""The engine with units that are not slides."""

import threading
import time

import numpy as np
import pytest

from wsi_features.base.pixels import Picture
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.engine.batches.gathering import Gathering
from wsi_features.engine.batches.items import EncoderOutput, Items, UnitOfItems
from wsi_features.engine.batches.pipeline import BatchSettings, Pipeline
from wsi_features.engine.events import Outcome, Spent
from wsi_features.engine.loop import Loop
from wsi_features.store.claims import Claims
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import InputWatch
from wsi_features.store.recipe import Recipe


class Numbers(UnitOfItems, Items):
    """A unit whose items are single pixels with their position as the value. Each step is written to `log`."""

    read_shape = (1, 1)
    unrelated = False
    shape = (1, 1)

    def __init__(self, name, count, log, read_seconds=0.0, write_seconds=0.0):
        self.id = name
        self.count = count
        self.weight = count
        self.log = log
        self.read_seconds = read_seconds
        self.write_seconds = write_seconds

    def finished(self, output):
        return None

    def open(self):
        return self

    def start_at(self, position):
        pass

    def load(self, position):
        time.sleep(self.read_seconds * (position % 3))
        self.log.append(("load", self.id))
        return Picture(np.full((1, 1, 3), position, np.uint8), self.shape)

    def sink(self, output):
        return NumberSink(self, output)

    def name(self, position):
        return str(position)

    def close(self):
        pass


class NumberSink(Gathering):
    def __init__(self, unit, output):
        super().__init__(output, unit.id, unit.id, unit.count, InputWatch([]))
        self.unit = unit

    def finish(self):
        unit = self.unit
        rows = self.rows()
        time.sleep(unit.write_seconds)
        unit.log.append(("finish", unit.id))
        unit.values = rows.take(rows.positions)[:, 0].tolist()
        return Outcome(unit.id, self.output.name, "done", len(unit.values))


def run_units(tmp_path, units, model_seconds=0.0, window=10**6):
    class Runner:
        def submit(self, patches):
            time.sleep(model_seconds * len(patches))
            units[0].log.extend([("model", "")] * len(patches))
            return lambda: np.stack(patches).reshape(-1, 3)

    events = []
    stop = threading.Event()
    output = EncoderOutput(
        folder=OutputFolder(tmp_path).encoder("e"),
        recipe=Recipe("e", {}, {}, "", "fp32", {}),
        preprocessing=Preprocessing(resize=None),
    )
    pipeline = Pipeline(lambda _: Runner(), BatchSettings(3, 4, window, 30), events.append, stop)
    loop = Loop(Claims(tmp_path / "claims", 90), None, events.append, stop)
    loop.run(units, [output], lambda: pipeline)
    assert [event.state for event in events if isinstance(event, Outcome)] == ["done"] * len(units)
    return events


def test_rows_keep_their_order_and_the_largest_unit_goes_first(tmp_path):
    log = []
    units = [Numbers(name, count, log, read_seconds=0.002) for name, count in (("a", 5), ("b", 50), ("c", 20))]
    run_units(tmp_path, units)
    assert [unit.values for unit in units] == [list(range(unit.count)) for unit in units]
    assert [name for step, name in log if step == "finish"] == ["b", "c", "a"]


def test_the_next_unit_is_read_while_the_last_is_computed_but_within_the_window(tmp_path):
    log = []
    run_units(tmp_path, [Numbers("a", 100, log), Numbers("b", 99, log)], model_seconds=0.003, window=16 * 3)
    assert log.index(("load", "b")) < log.index(("finish", "a"))

    loaded_ahead = np.cumsum([{"load": 1, "model": -1, "finish": 0}[step] for step, _ in log])
    assert 8 <= loaded_ahead.max() <= 16 + 2 * 4  # the window holds 16 items, and a batch 4


@pytest.mark.parametrize(
    ("stage", "read", "model", "write"), [("reading", 0.1, 0, 0), ("model", 0, 0.03, 0), ("writing", 0, 0, 0.4)]
)
def test_the_slow_stage_is_reported(tmp_path, stage, read, model, write):
    log = []
    events = run_units(tmp_path, [Numbers(name, 16, log, read, write) for name in "abc"], model)
    reports = [event for event in events if isinstance(event, Spent)]
    spent = {}
    for name in vars(Spent()):
        spent[name] = sum(getattr(report, name) for report in reports)
    assert spent[stage] > 0.7 * sum(spent.values())


def test_the_model_goes_on_while_a_unit_is_published(tmp_path):
    log = []
    run_units(tmp_path, [Numbers("a", 101, log, write_seconds=1), Numbers("b", 100, log)], model_seconds=0.001)
    before_publishing = log[: log.index(("finish", "a"))]
    assert before_publishing.count(("model", "")) == 201


def test_a_worker_opens_only_a_few_small_units_ahead(tmp_path):
    log = []
    run_units(tmp_path, [Numbers(f"u{number}", 1, log, write_seconds=0.05) for number in range(12)])
    open_units = np.cumsum([{"load": 1, "model": 0, "finish": -1}[step] for step, _ in log])
    assert open_units.max() <= 4
