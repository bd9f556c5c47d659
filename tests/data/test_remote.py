import socket
import struct
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from medvlfm.data import remote
from medvlfm.data.dataset import open_split
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.job import train
from tests.support import TINY, deepspeed, finish, start, tiny_recipe
from tests.training.jobs import assert_same_run, logged, status


class Handler(BaseHTTPRequestHandler):
    """Of four requests for a file, one is reset, one refused and one cut short, if the server is `flaky`."""

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).removeprefix("/bucket/")
        server.requests.append(self.path)
        server.counts[name] += 1
        fault = server.counts[name] % 4 if server.flaky else 0
        if fault == 1 or (server.down and name.endswith(server.down)):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return None
        if fault == 2 or not (server.folder / name).is_file():
            return self.send_error(503 if fault == 2 else 404)
        data = (server.folder / name).read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.resumed += start > 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return self.wfile.write(data[start : (start + len(data)) // 2 if fault == 3 else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(shards, cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("PAUSES", "PAUSES_AT_START"):
        monkeypatch.setattr(remote, name, [0] * len(getattr(remote, name)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            folder=shards, flaky=False, ranges=True, down=None, resumed=0, requests=[], counts=Counter()
        )
        server.url = f"http://127.0.0.1:{server.server_port}/bucket"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_server_that_drops_connections_gives_the_same_run(server, trained, tmp_path, ranges):
    server.flaky, server.ranges = True, ranges
    train(tiny_recipe(), server.url, tmp_path / "run", Ranks())
    assert_same_run(tmp_path / "run", trained)
    assert {count for name, count in server.counts.items() if name.endswith(".tar")} == {4}
    assert (server.resumed > 0) == ranges


def test_ranks_and_workers_download_and_index_each_tar_once(server, trained, tmp_path):
    data = f"{server.url}/{{train-{{000000..000003}},valid-000000}}.tar?token=secret"
    arguments = ["train", "demo", "--data", data, "--out", tmp_path / "run", *TINY, "runtime.workers=2"]
    finish(start(*deepspeed(2), "medvlfm", *arguments))
    assert logged(tmp_path / "run", "loss") == pytest.approx(logged(trained, "loss"), abs=1e-5)
    assert list(server.counts.values()) == [2] * 5  # For its size, and for its bytes.
    assert all(request.endswith("?token=secret") for request in server.requests)


def test_the_cache_stays_within_its_bound(server, shards, cache, tmp_path, monkeypatch):
    room = 2.5 * max(path.stat().st_size for path in shards.glob("*.tar"))
    monkeypatch.setenv("MEDVLFM_SHARD_CACHE_GIB", str(room / 2**30))
    with pytest.raises(UserError, match="Raise MEDVLFM_SHARD_CACHE_GIB, or lower"):
        train(tiny_recipe(), server.url, tmp_path / "run", Ranks())
    split, local = open_split(server.url, "train"), open_split(shards, "train")
    for number in [*range(13), 0]:
        assert split.image(number).tobytes() == local.image(number).tobytes()
        assert 0 < sum(path.stat().st_size for path in (cache / "shards").iterdir()) <= room
    assert server.counts["train-000000.tar"] == 2


def test_a_damaged_copy_is_fetched_again(server, shards, cache):
    split = open_split(server.url, "test")
    split.caption(0)
    (copy,) = (cache / "shards").glob("[!.]*")
    copy.write_bytes(bytes(copy.stat().st_size))
    assert split.caption(0) == open_split(shards, "test").caption(0)


def test_an_outage_fails_the_job_without_skipping_a_sample_or_showing_a_token(
    server, trained, shards, tmp_path
):
    server.down, run = "valid-000000.tar", tmp_path / "run"
    with pytest.raises(UserError, match=r"valid-000000.tar failed 11 times"):
        train(tiny_recipe(), f"{server.url}?token=secret", run, Ranks())
    assert (status(run)["step"], status(run)["bad_samples"]) == (4, [])
    assert not [path for path in run.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    train(tiny_recipe(), shards, run, Ranks())
    assert_same_run(run, trained)


def test_a_missing_file_is_not_retried(server):
    with pytest.raises(UserError, match=r"nowhere/index.json gives HTTP Error 404"):
        open_split(f"{server.url}/nowhere", "train")
    assert len(server.requests) == 1


def test_s3_requests_are_signed_and_captioned_like_local_shards(
    server, trained, shards, medvlfm, monkeypatch
):
    settings = {"ENDPOINT_URL": server.url.removesuffix("/bucket"), "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "reader", "SECRET_ACCESS_KEY": "secret"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert medvlfm("caption", trained, "s3://bucket").out == medvlfm("caption", trained, shards).out != ""
    assert all("X-Amz-Credential=reader" in request for request in server.requests)
