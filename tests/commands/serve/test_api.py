import asyncio
import csv
import gc
import json
import signal
import socket
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.serving import HEADERS, PATH, ask, ask_all, body_of, connect, messages, soak
from medvlfm import Captioner
from medvlfm.commands.serve.access import KEY_VARIABLE, check_key
from medvlfm.commands.serve.admission import Limits
from medvlfm.commands.serve.batcher import Batcher
from medvlfm.errors import UserError
from medvlfm.inference.image_inputs import as_sample
from tests.support import finish, start

KEY = "a-key-of-enough-length"


@pytest.fixture(scope="module")
def captioner(trained):
    return Captioner.load(trained)


@pytest.fixture(scope="module")
def files(phantoms):
    return [path.read_bytes() for path in sorted((phantoms / "test").iterdir())]


def client_of(port, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


def send(port, method, path, body=None, **headers):
    with connect(port) as connection:
        connection.request(method, path, body, HEADERS | {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_for_requests(port, count):
    for _ in range(3000):
        if json.loads(send(port, "GET", "/health")[1])["requests"] == count:
            return
        time.sleep(0.01)
    pytest.fail(f"The server never had {count} requests.")


@pytest.fixture
def held(captioner, monkeypatch):
    """Holds the model before each batch until it is let go, and notes the batches' sizes."""
    entered, go, sizes, run = threading.Event(), threading.Event(), [], captioner.caption_batches

    def caption_batches(batches, details):
        batches = list(batches)
        sizes.append(sum(len(batch.samples) for batch in batches))
        entered.set()
        go.wait(60)
        return run(batches, details)

    monkeypatch.setattr(captioner, "caption_batches", caption_batches)
    yield entered, go, sizes
    go.set()


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("trained", []), ("trained", ["decode.strategy=consensus", "decode.samples=3"]), ("retriever", [])],
)
def test_the_openai_client_gets_the_commands_captions(
    medvlfm, serving, phantoms, files, request, model, overrides
):
    model = request.getfixturevalue(model)
    _, *rows = csv.reader(medvlfm("caption", model, phantoms / "test", *overrides).out.splitlines())
    client = client_of(serving(Captioner.load(model, overrides)))
    assert [each.id for each in client.models.list()] == ["run"]
    for data, (_, expected) in zip(files, rows, strict=True):
        asked = {"model": "any", "messages": messages(data)}
        whole = client.chat.completions.create(**asked)
        *chunks, last = client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        )
        assert whole.choices[0].message.content == expected
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert (chunks[-1].choices[0].finish_reason, last.usage) == (
            whole.choices[0].finish_reason,
            whole.usage,
        )


def test_max_tokens_ends_a_caption_at_a_word(serving, retriever, files):
    captioner = Captioner.load(retriever)
    answer = client_of(serving(captioner)).chat.completions.create(
        model="", messages=messages(files[0]), max_tokens=2
    )
    assert answer.choices[0].message.content.split() == captioner(files[0]).split()[:2]
    assert answer.choices[0].finish_reason == "length"


def test_waiting_requests_share_a_batch_without_those_that_left(serving, captioner, files, held):
    (entered, go, sizes), port = held, serving(captioner, limits=Limits(requests=6))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask_all, port, [body_of(files[0])])
        assert entered.wait(60)
        with connect(port) as leaving, connect(port) as one, connect(port) as other:
            for connection in (leaving, one, other):
                connection.request("POST", PATH, body_of(files[1], stream=True), HEADERS)
            # A stream's first chunk says that its image is read.
            streams = [connection.getresponse() for connection in (leaving, one, other)]
            for stream in streams:
                stream.readline()
            with connect(port) as slow, connect(port) as slower:
                for connection in (slow, slower):
                    connection.request("POST", PATH, b"{", HEADERS | {"Content-Length": "9"})
                wait_for_requests(port, 6)
                assert send(port, "POST", PATH, b"")[0] == 429
            streams[0].close()
            leaving.close()
            wait_for_requests(port, 3)
            go.set()
            assert all(stream.read().endswith(b"data: [DONE]\n\n") for stream in streams[1:])
    assert sizes == [1, 2]
    assert first.result() == [captioner(files[0])]


def test_a_sample_that_fails_leaves_its_batch_answered_and_the_log_clean(captioner, files, capsys):
    class Failing:
        def load(self):
            raise RuntimeError("".join(["Jane", " Doe"]))

    good = as_sample(files[0], "", None, captioner.recipe, captioner.resize)

    async def both():
        async def last(sample):
            return [item async for item in batcher.caption(sample, details=False, stream=False)][-1]

        running = asyncio.create_task((batcher := Batcher(captioner)).run())
        found = await asyncio.gather(last(good), last(type(good)("", (Failing(),))), return_exceptions=True)
        running.cancel()
        return found

    caption, refusal = asyncio.run(both())
    assert (caption.text, refusal.status) == (captioner(files[0]), 500)
    assert "RuntimeError" in (logged := capsys.readouterr().err)
    assert "Jane Doe" not in logged + str(refusal)


def test_bad_huge_and_abandoned_requests_leave_nothing(
    serving, captioner, files, tmp_path, monkeypatch, capfd
):
    captions = dict(zip(files, captioner(files), strict=True))
    port = serving(captioner)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # A temporary file would fail.
        assert soak(port, captions, 28) == []
    wait_for_requests(port, 0)
    assert "Traceback" not in "".join(capfd.readouterr())


def test_a_refused_upload_is_freed_without_the_garbage_collector(serving, captioner):
    port, body = serving(captioner), body_of(bytes(2**22))
    ask_all(port, [body])
    gc.disable()
    tracemalloc.start()
    try:
        assert ask_all(port, [body] * 4) == [400] * 4
        wait_for_requests(port, 0)
        assert tracemalloc.get_traced_memory()[0] < 2**22
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_mistaken_request_is_told_why(serving, captioner, phantoms, files):
    port = serving(captioner, limits=Limits(request_bytes=2**19))

    def with_url(url):
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    good, path = {"messages": messages(files[0])}, phantoms / "test/phantom_test_0000.jpg"
    with socket.create_server(("127.0.0.1", 0)) as own:
        for body, status, message in (
            (with_url(f"http://127.0.0.1:{own.getsockname()[1]}/a.png"), 400, "no URL or path"),
            (with_url(path.as_uri()), 400, "no URL or path"),
            (with_url(str(path)), 400, "no URL or path"),
            (with_url("data:image/png;base64,A"), 400, "base64"),
            ({"messages": messages()}, 400, "no image"),
            ({"messages": messages(b"text")}, 400, "Image 1 is damaged"),
            ({"messages": messages(*files[:2])}, 400, "reads one image"),
            ({"messages": messages(files[0], prompt="x" * 20_001)}, 413, "characters"),
            ({"messages": messages(*[b""] * 2001)}, 413, "files"),
            ({"messages": [], "x": [[]] * 60_000}, 413, "JSON values"),
            (good | {"n": 2}, 400, "n: "),
            (good | {"stop": ["."]}, 400, "no stop"),
            ([], 400, "The request"),
        ):
            found, text = send(port, "POST", PATH, json.dumps(body))
            assert (found, message in json.loads(text)["error"]["message"]) == (status, True), text
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()
    assert send(port, "POST", PATH, b"", Content_Type="text/plain")[0] == 415
    assert send(port, "GET", "/docs")[0] == 404
    with connect(port) as connection:  # In chunks, so that no header tells its size.
        assert ask(connection, iter([b" " * 2**19, b" "])) == 413


def test_a_prompt_that_the_context_would_cut_is_refused(serving, trained, files):
    captioner = Captioner.load(trained)
    captioner.reads_prompts, client = True, client_of(serving(captioner))
    assert client.chat.completions.create(model="any", messages=messages(files[0], prompt="Why?")).choices
    too_long = messages(files[0], prompt="qz " * captioner.template.context)
    with pytest.raises(openai.BadRequestError, match="too long for the model's context"):
        client.chat.completions.create(model="any", messages=too_long)


def test_uploads_are_bounded_together_and_in_time(serving, captioner):
    port = serving(captioner, limits=Limits(bytes_in_all=100, silent_seconds=0.3))
    assert send(port, "POST", PATH, b" " * 101)[0] == 429
    assert send(port, "POST", PATH, b"{", Content_Length="9")[0] == 408
    assert send(port, "POST", PATH, b" " * 100)[0] == 400


def test_other_hosts_pages_and_names_are_refused(serving, captioner):
    port = serving(captioner)
    for headers, status in (
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # Through a tunnel.
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": f"rebound.test:{port}", "Origin": f"http://rebound.test:{port}"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
    ):
        assert send(port, "GET", "/v1/models", **headers)[0] == status, headers


def test_a_key_guards_all_but_the_page_and_health(serving, captioner, files):
    port = serving(captioner, key=KEY)
    assert [send(port, "GET", path, Host="lab.test")[0] for path in ("/", "/health", "/v1/models")] == [
        200,
        200,
        401,
    ]
    assert {send(port, "POST", path, b"")[0] for path in (PATH, "/page/caption", "/page/heat-map")} == {401}
    assert (
        send(port, "GET", "/v1/models", Authorization=f"Bearer {KEY}", Origin="http://other.test")[0] == 403
    )
    with pytest.raises(openai.AuthenticationError):
        client_of(port, KEY[:-1]).models.list()
    assert client_of(port, KEY).chat.completions.create(model="", messages=messages(files[0])).choices


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "lab.test"])
def test_any_other_address_needs_a_key(host):
    with pytest.raises(UserError, match=KEY_VARIABLE):
        check_key(host, "")
    with pytest.raises(UserError, match="16 or more"):
        check_key(host, "short")
    check_key(host, KEY)


def test_the_command_refuses_before_it_listens_or_loads(medvlfm, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in medvlfm("serve", "none", "--port", taken.getsockname()[1]).err
    monkeypatch.setattr("medvlfm.commands.serve.command.listen", None)
    assert "needs a key" in medvlfm("serve", "none", "--host", "0.0.0.0").err


@pytest.mark.process
def test_the_command_serves_and_logs_no_request(trained, captioner, files):
    process = start(sys.executable, "-m", "medvlfm", "serve", trained, "--port=0", forked=True)
    try:
        address = next(line for line in process.stderr if "http://127.0.0.1:" in line).partition(
            "127.0.0.1:"
        )[2]
        assert ask_all(int(address.partition(".")[0]), [body_of(files[0]), b"Jane"]) == [
            captioner(files[0]),
            400,
        ]
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process) == ("", "")
