import getpass
import json
import os
import signal
import socket
import sqlite3
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from io import BytesIO

import pytest

from medvlfm.config.load import dump_recipe
from medvlfm.distributed.process_group import Ranks
from medvlfm.runs.records import read_records
from medvlfm.runs.settings import without_locations
from medvlfm.training.trackers import senders
from medvlfm.training.trackers.__main__ import main
from medvlfm.training.trackers.steps import StepReader
from medvlfm.training.trainer import train
from tests.support import finish, start, tiny_recipe

# It dies in step 8, so steps 5 to 7 are logged and then lost with it.
KILLED = """
import os, signal
from medvlfm import cli
from medvlfm.training.logs import Logs
log_step = Logs.step
Logs.step = lambda self, step, values: (
    os.kill(os.getpid(), signal.SIGKILL) if step == 8 else log_step(self, step, values)
)
cli.main()
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def wandb_records(path):
    """LevelDB's log format behind a header of 7 bytes, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 2**15) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@pytest.mark.process
@pytest.mark.skipif(not (find_spec("mlflow") and find_spec("wandb")), reason="needs mlflow and wandb")
def test_a_killed_and_resumed_run_is_one_curve_and_only_numbers_and_settings_are_sent(
    shards, tmp_path, monkeypatch, listener
):
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db", "WANDB_MODE": "offline"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    # Where wandb would ask a cloud about this machine.
    variables["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = "http://{}:{}".format(*listener.getsockname())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    recipe, run = tiny_recipe("runtime.trackers=wandb,mlflow"), tmp_path / "run"
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    arguments = "train", tmp_path / "recipe.yaml", "--data", shards, "--out", run
    finish(
        start(sys.executable, "-c", KILLED, *arguments, PYTHONPATH=os.pathsep.join(sys.path)), -signal.SIGKILL
    )
    for _ in range(600):  # Its sender outlives it, and sends steps that will be trained again.
        if (sent := run / "trackers/wandb.step").is_file() and sent.read_text() == "6":
            break
        time.sleep(0.1)
    assert sent.read_text() == "6"
    train(recipe, shards, run, Ranks())
    with pytest.raises(BlockingIOError):
        listener.accept()

    losses = [(record["step"], record["loss"]) for record in read_records(run / "log.jsonl")]
    assert [step for step, _ in losses] == list(range(1, 9))
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        curve = "select step, value from metrics where key = ? order by step"
        assert store.execute(curve, ["train/loss"]).fetchall() == losses
        assert [step for step, _ in store.execute(curve, ["valid/rouge1"])] == [4, 8]
        assert store.execute("select name, status from runs").fetchall() == [("run", "FINISHED")]
        assert store.execute("select key from tags").fetchall() == [("mlflow.runName",)]
        settings = dict(store.execute("select key, value from params"))
        assert settings["train.lr"] == "0.002"
        sent = str([settings, store.execute("select user_id from runs").fetchall()])

    files = sorted(run.glob("trackers/wandb/offline-run-*/*.wandb"))
    assert (len(files), len({path.name for path in files})) == (2, 1)
    records = [record for path in files for record in wandb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["_step"], row["train/loss"]) for row in rows] == losses
    assert [row["_step"] for row in rows if "valid/rouge1" in row] == [4, 8]
    kinds = {record.WhichOneof("record_type") for record in records}
    assert not kinds & {"stats", "output", "output_raw", "files", "artifact"}
    assert not list(run.glob("trackers/wandb/offline-run-*/files/*"))
    sent += str(records)
    for private in (str(tmp_path), sys.prefix, "phantom"):
        assert private not in sent
    for name in (getpass.getuser(), socket.gethostname()):
        assert f'"{name}"' not in sent.replace("'", '"')


@pytest.mark.process
@pytest.mark.parametrize("program", ["raise SystemExit(1)", "import time; time.sleep(600)"])
def test_a_tracker_that_fails_or_hangs_costs_no_training(program, shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(senders, "find_spec", lambda name: name == "mlflow")
    monkeypatch.setattr(senders, "SECONDS_TO_FINISH", 0)
    monkeypatch.setattr(senders.Senders, "_command", lambda *_: [sys.executable, "-c", program])
    train(tiny_recipe("runtime.trackers=wandb,mlflow", "train.max_steps=2"), shards, tmp_path, Ranks())
    assert json.loads((tmp_path / "status.json").read_text())["status"] == "finished"
    messages = capsys.readouterr().err
    assert "mlflow lacks some steps" in messages
    assert "medvlfm[wandb]" in messages


def test_a_step_waits_for_its_validation_and_for_the_end_of_its_line():
    steps, validations = BytesIO(), BytesIO()
    reader = StepReader(steps, validations)

    def grow(file, text):
        at = file.tell()
        file.seek(0, 2), file.write(text.encode()), file.seek(at)

    grow(steps, '{"step": 1, "epoch": 1, "loss": null}\n{"step": 2, "ep')
    assert list(reader.read(finished=False)) == []
    grow(validations, '{"step": 1, "metrics": {"bertscore:a/b": 0.5}, "other_images": {}, "protocol": "x"}\n')
    grow(steps, 'och": 2}\n')
    assert list(reader.read(finished=False)) == [(1, {"train/epoch": 1, "valid/bertscore_a_b": 0.5})]
    assert list(reader.read(finished=True)) == [(2, {"train/epoch": 2})]


def test_settings_name_no_folder_or_host():
    values = ["/home/ann/llm", "https://host/a/model.bin?token=1", "owner/name", 3]
    assert without_locations(values) == ["llm", "model.bin", "owner/name", 3]
    assert without_locations(["/data/trial#2/smith/llm", "~/a#b/llm#1"]) == ["llm", "llm#1"]
    assert without_locations("alignscore:/home/smith/a.ckpt#/home/smith/b") == "alignscore:a.ckpt#b"


def test_sending_by_hand_names_a_missing_library(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(sys, "argv", ["trackers", "wandb", str(tmp_path)])
    with pytest.raises(SystemExit):
        main()
    assert "pip install 'medvlfm[wandb]'" in capsys.readouterr().err
