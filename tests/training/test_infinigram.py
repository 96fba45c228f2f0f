"""The infini-gram client, against a server on this machine that speaks its protocol."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from training_oracle import TEXTS

import mechx
from mechx import MechxError

TEXT = "Then John went to the store, John gave a ball to Tom. The war lasted from the year 2000."
SHARDS = [TEXTS[:3], [*TEXTS[3:], "cats AND dogs live here in peace", TEXTS[5]]]


def answer(request):
    query, kind = request["query"], request["query_type"]
    if request["index"] != "v4_test":
        return 400, {"error": "Invalid index"}
    assert len(query.encode()) < 500 and " AND " not in query and " OR " not in query
    hits = [[text for text in shard if f" {query}" in f" {text}"] for shard in SHARDS]
    if kind == "count":
        return 200, {"count": sum(map(len, hits)), "approx": False}
    if kind == "find":
        return 200, {"cnt": sum(map(len, hits)), "segment_by_shard": [[70, 70 + len(h)] for h in hits]}
    assert kind == "get_doc_by_rank" and 1 <= request["max_disp_len"] <= 10_000
    text = hits[request["s"]][request["rank"] - 70]
    before, _, after = text.partition(query)
    blocked = "1732" in text
    spans = [] if blocked else [[before, None], [query, "0"], [after, None]]
    return 200, {
        "doc_ix": TEXTS.index(text) if text in TEXTS else 99,
        "blocked": blocked,
        "spans": spans,
        "metadata": "{}",
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            self.server.finished.wait()
        if fault in ("hang", "drop"):
            return
        status, body = fault or answer(request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.faults, running.finished = [], [], threading.Event()
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.finished.set()
        running.shutdown()


def service(server, index="v4_test", **options):
    return mechx.InfiniGram(index, url=f"http://127.0.0.1:{server.server_port}/", wait=0, **options)


def test_it_finds_what_a_local_search_finds(server):
    found, local = (mechx.verbatim(TEXT, corpus) for corpus in (service(server), SHARDS[0] + SHARDS[1]))
    assert found.labels == local.labels and len(found) == 3 and found.coverage == local.coverage
    assert [span["count"] for span in found.spans] == [span["count"] for span in local.spans] == [1, 1, 2]
    [store], [war], _ = (span["documents"] for span in found.spans)
    assert store["before"] + store["match"] + store["after"] == TEXTS[0] and store["match"] == found.labels[0]
    assert "withheld" in war["source"]


def test_operators_and_long_spans_are_never_sent(server):
    assert mechx.verbatim("cats AND dogs live here in peace", service(server)).labels == [
        "AND dogs live here in peace"
    ]
    assert mechx.verbatim(" ".join(["é" * 200] * 6), service(server)).coverage == 0


def test_failures_are_retried(server):
    server.faults += [(500, {"error": "busy"}), (200, {"error": "busy"}), (502, b"<html>"), "drop"]
    assert len(mechx.verbatim(TEXT, service(server))) == 3
    assert server.requests[0] == server.requests[4] != server.requests[5]


@pytest.mark.parametrize(
    ("faults", "options", "message"),
    [
        ([(200, {"error": "busy"})] * 3, {"retries": 2}, "after 3 attempts.*busy"),
        (["hang"] * 2, {"retries": 1, "timeout": 0.1}, "after 2 attempts.*Timeout"),
        ([], {"index": "v4_other"}, "after 1 attempt.*Invalid index"),
        ([(200, {"hello": 1})], {}, "did not answer as infini-gram does"),
    ],
)
def test_a_failure_is_an_error_and_never_an_absent_span(server, faults, options, message):
    server.faults += faults
    with pytest.raises(MechxError, match=message):
        mechx.verbatim(TEXT, service(server, **options))
