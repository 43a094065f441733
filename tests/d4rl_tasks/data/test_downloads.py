"""Downloads and the cache, against a server on the loopback interface."""

import dataclasses
import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmark.baselines.synthetic import random_arrays
from d4rl_tasks import UserError, load_task
from d4rl_tasks.data import cache, generate
from d4rl_tasks.data.catalog import CATALOG

ID = "hopper-medium-v2"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, body, length = self.server.replies.get(self.path.split("/")[1], (404, b"", 0))
        if len(self.server.asked) <= self.server.breaks:
            body = body[:5000]
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def body(tmp_path):
    arrays = random_arrays(11, 3, rows=300)
    generate.save(tmp_path / "source.hdf5", arrays | {"next_observations": arrays["observations"]})
    return (tmp_path / "source.hdf5").read_bytes()


@pytest.fixture
def server(body, tmp_path, monkeypatch):
    """It stands in for the host and the mirror of one id, whose official file is now `body`."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.replies, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        server.breaks = 0  # so many replies break off
        monkeypatch.setattr(time, "sleep", lambda _: None)
        entry = dataclasses.replace(CATALOG[ID], url=f"{server.url}/host/hopper.hdf5", sha256=hashlib.sha256(body).hexdigest())
        monkeypatch.setitem(CATALOG, ID, entry)
        monkeypatch.setattr(cache, "V2_MIRROR", f"{server.url}/mirror")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("D4RL_MIRROR", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_download_is_checked_and_cached(server, body):
    server.replies["host"] = 200, body, len(body)
    assert load_task(ID).data["official"]
    assert load_task(ID).data["rows"] == 297  # as qlearning_dataset: without the timeouts, and not from next_observations
    assert server.asked == ["/host/hopper.hdf5"]


def test_a_download_that_breaks_off_is_tried_again(server, body, tmp_path):
    server.replies["host"], server.breaks = (200, body, len(body)), 2
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / ".partial-hopper.hdf5").write_bytes(b"left by a killed process")
    assert load_task(ID).data["official"] and server.asked == ["/host/hopper.hdf5"] * 3


@pytest.mark.parametrize("fault", ["404", "cut short", "half a file", "a web page", "another id's hash"])
def test_a_bad_reply_leaves_no_file_and_the_mirror_is_tried(fault, server, body, tmp_path, monkeypatch):
    other = body + b"\0"
    entry = dataclasses.replace(CATALOG["hopper-expert-v2"], sha256=hashlib.sha256(other).hexdigest())
    monkeypatch.setitem(CATALOG, entry.id, entry)
    server.replies["host"] = {
        "404": (404, b"", 0),
        "cut short": (200, body[:5000], len(body)),
        "half a file": (200, body[:5000], 5000),
        "a web page": (200, b"<html>", 6),
        "another id's hash": (200, other, len(other)),
    }[fault]
    with pytest.raises(UserError) as error:
        load_task(ID)
    assert all(part in str(error.value) for part in (CATALOG[ID].url, str(tmp_path / "cache" / "hopper.hdf5"), "--dataset-path"))
    assert not list((tmp_path / "cache").glob("*.hdf5"))
    server.replies["mirror"] = 200, body, len(body)
    assert load_task(ID).data["official"]


def test_a_sound_file_with_an_unknown_hash_is_marked(server, body, capsys):
    server.replies["host"] = 200, body + b"\0", len(body) + 1
    data = load_task(ID).data
    assert (data["official"], data["origin"]) == (False, "unverified") and "not verified" in capsys.readouterr().err
    assert data["rows"] == 297


def test_a_named_mirror_is_the_only_place_asked(server, body, monkeypatch):
    monkeypatch.setenv("D4RL_MIRROR", f"{server.url}/mine/")
    server.replies["mine"] = 200, body, len(body)
    assert load_task(ID).data["official"] and server.asked == ["/mine/hopper.hdf5"]


def test_a_broken_cached_file_is_reported_and_kept(server, body, tmp_path):
    path = tmp_path / "cache" / "hopper.hdf5"
    path.parent.mkdir()
    path.write_bytes(body[:5000])
    with pytest.raises(UserError, match=r"(?s)truncated.*--dataset-path"):
        load_task(ID)
    assert path.read_bytes() == body[:5000] and not server.asked
