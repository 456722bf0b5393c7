"""The ledger in other systems' formats, read by their own parsers."""

import csv
import io
import json
import subprocess
from base64 import b64encode
from datetime import datetime

import httpx
import pytest
from google.protobuf.json_format import ParseDict
from governed import draft, reply, table
from harness import BINARY, eventually
from ledgers import shared_books
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from origin import DENIED_HOST, HOST, HttpOrigin
from prometheus_client.openmetrics.parser import text_string_to_metric_families

pytest_plugins = ["ledgers"]

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a";=1', "a\n=1"]


@pytest.fixture(scope="module")
def busy(tmp_path_factory, pki):
    with shared_books(tmp_path_factory, pki) as books:
        rules = enumerate(FORMULAS)
        books.configure(
            "".join(
                table("rule", name=n, host=HOST, path=f"/f{i}", action="deny") for i, n in rules
            )
        )
        with books.agent() as http:
            http.get("/page", headers=TRACED)
            http.get("/other", headers={"traceparent": f"00-{'0' * 32}-{PARENT}-01"})
            books.write(http, "second")
            for index in range(len(FORMULAS)):
                assert http.get(f"/f{index}").status_code == 403
            quoted = draft(workflow_id='a"b\\', task_id='c"d')
            sealed = books.veda("handoff", "seal", "--header", input=json.dumps(quoted))
            http.get("/", headers={"Veda-Handoff": sealed.stdout.strip()})
        books.veda("halt")
        yield books


def traces(document):
    """OTLP/JSON is protobuf's JSON, except that its ids are in hex."""

    def with_base64(members):
        ids = members.keys() & {"traceId", "spanId", "parentSpanId"}
        return members | {key: b64encode(bytes.fromhex(members[key])).decode() for key in ids}

    request = ParseDict(json.loads(document, object_hook=with_base64), ExportTraceServiceRequest())
    return [s for each in request.resource_spans for scope in each.scope_spans for s in scope.spans]


def assert_joins_the_agents_trace(spans):
    decision, work = [span for span in spans if span.trace_id.hex() == TRACE]
    assert (decision.parent_span_id.hex(), work.parent_span_id) == (PARENT, decision.span_id)
    assert len({span.span_id for span in spans}) == len(spans)
    for span in spans:
        assert (len(span.trace_id), len(span.span_id)) == (16, 8) and any(span.trace_id)
        assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano


def test_json_lines_are_the_exact_lines_and_verify(busy):
    text = busy.export()
    assert text == "".join(busy.file(stream).read_text() for stream in busy.streams())
    (busy.veda.work / "spans.jsonl").write_text(text)
    assert busy.verify("spans.jsonl")["status"] == "intact"


def test_an_export_without_its_tail_is_not_called_intact(busy):
    (busy.veda.work / "cut.jsonl").write_bytes(b"\n".join(busy.lines(busy.streams()[0])[:4]))
    assert busy.verify("cut.jsonl", status=None)["status"] != "intact"


def test_no_cell_is_a_formula(busy):
    text = busy.export("--format", "csv")
    rows = list(csv.DictReader(io.StringIO(text), strict=True))
    assert [row["span"] for row in rows] == [span["span_id"] for span in busy.spans()]
    assert sum(row["code"] == "POLICY_DENIED" for row in rows) == len(FORMULAS)
    for delimiter in ",;\t":
        for row in csv.reader(io.StringIO(text), delimiter=delimiter):
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row), row


def test_ocsf_events_are_api_activity_of_schema_1_3(busy):
    events = [*map(json.loads, busy.export("--format", "ocsf").splitlines())]
    required = {"activity_id", "category_uid", "class_uid", "type_uid", "time", "severity_id"}
    required |= {"metadata", "actor", "api", "src_endpoint", "action_id"}
    optional = {"activity_name", "status_id", "status_code", "disposition_id", "message"}
    optional |= {"dst_endpoint", "unmapped"}
    for event, span in zip(events, busy.spans(), strict=True):
        assert required <= event.keys() <= required | optional
        assert (event["category_uid"], event["class_uid"]) == (6, 6003)
        assert event["activity_id"] in (0, 1, 2, 3, 4, 99)
        assert event["type_uid"] == 600300 + event["activity_id"]
        assert event["severity_id"] in range(7) and event["status_id"] in range(3)
        assert abs(event["time"] - datetime.fromisoformat(span["timestamp"]).timestamp() * 1e3) < 2
        metadata = event["metadata"]
        assert (metadata["version"], metadata["profiles"]) == ("1.3.0", ["security_control"])
        assert metadata["product"]["vendor_name"] and metadata["uid"] == span["span_id"]
        assert event["api"]["operation"] and event["src_endpoint"]["name"]
        assert event["actor"]["user"]["name"]
        judged = {"allowed": (1, 1), "refused": (2, 2), None: (0, 17)}
        decision = span["metadata"].get("decision")
        assert (event["action_id"], event["disposition_id"]) == judged[decision]


def test_exported_traces_join_the_agents(busy):
    lines = busy.export("--format", "otlp").splitlines()
    assert_joins_the_agents_trace([span for line in lines for span in traces(line)])


def test_a_collector_gets_every_span_once_after_an_outage(books):
    accepted = []

    def collect(exchange):
        body = b"".join(exchange.blocks())
        is_up = len(collector.requests) > 1
        accepted.extend(traces(body) if is_up else [])
        reply(exchange, 200 if is_up else 503)

    with HttpOrigin() as collector:
        collector.routes["/v1/traces"] = collect
        books.configure(f'[ledger]\notlp = "http://127.0.0.1:{collector.port}"\n')
        with books.agent() as http:
            http.get("/page", headers=TRACED)
            eventually(lambda: collector.requests)
            http.get("/just-before-the-end")
    assert len(accepted) == 4
    assert_joins_the_agents_trace(accepted)
    assert collector.requests[0].headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("status", [400, 413])
def test_a_batch_that_the_collector_rejects_is_not_sent_again(books, status):
    batches = []

    def collect(exchange):
        batches.append(b"".join(exchange.blocks()))
        reply(exchange, status if b"/rejected" in batches[-1] else 200)

    with HttpOrigin() as collector:
        collector.routes["/v1/traces"] = collect
        books.configure(f'[ledger]\notlp = "http://127.0.0.1:{collector.port}"\n')
        with books.agent() as http:
            http.get("/rejected")
            eventually(lambda: batches)
            http.get("/later")
            eventually(lambda: b"/later" in batches[-1])
    assert sum(b"/rejected" in batch for batch in batches) == 1


def test_following_and_a_cursor_lose_and_repeat_nothing(books):
    veda, cursor, out = books.veda, books.veda.work / "cursor", books.veda.work / "out"
    with books.agent() as http, out.open("w") as sink:
        follower = veda.spawn([BINARY, "ledger", "export", "-f", "--cursor", cursor], stdout=sink)
        http.get("/first")
        second = books.read("/second")
        # The cursor of a stream that has been read to its close is the largest number.
        ends = {http.stream_name: books.file(http.stream_name).stat().st_size, second: 2**64 - 1}
        eventually(lambda: json.loads(cursor.read_text())["offsets"] == ends)
        follower.terminate()
        follower.wait()
        for _ in range(5):
            http.get("/third")
    for stream in (http.stream_name, second):
        books.age(stream)
    veda("ledger", "prune")
    printed = out.read_text() + books.export("--cursor", cursor)
    assert sorted(printed.splitlines()) == sorted(books.export().splitlines())
    assert books.export("--cursor", cursor) == ""
    cursor.write_text("{")
    veda("ledger", "export", "--cursor", cursor, status=2)


def test_a_cursor_stays_when_the_output_cannot_be_written(busy):
    with open("/dev/full", "w") as full:
        words = [BINARY, "ledger", "export", "--cursor", "unmoved"]
        assert busy.veda.spawn(words, stdout=full, stderr=subprocess.DEVNULL).wait()
    assert busy.export("--cursor", "unmoved") == busy.export()


def test_a_cursor_tells_of_records_that_were_pruned_before_it_reached_them(books):
    books.export("--cursor", "cursor")
    stream = books.read("/page")
    books.veda("ledger", "prune", "--before", "0s", "--yes")
    assert stream in books.veda("ledger", "export", "--cursor", "cursor", status=None).stderr


def test_a_damaged_line_does_not_hold_back_other_streams(books):
    damaged, _ = books.read("/first"), books.read("/second")
    books.rewrite(damaged, [*books.lines(damaged)[:2], b"{", *books.lines(damaged)[2:]])
    done = books.veda("ledger", "export", "--format", "ocsf", status=None)
    assert damaged in done.stderr and "/second" in done.stdout


def test_metrics_count_calls_under_bounded_labels(books):
    def samples():
        answer = httpx.get(f"http://{http.ready['admin']}/metrics", trust_env=False)
        assert answer.headers["Content-Type"].startswith("application/openmetrics-text")
        families = text_string_to_metric_families(answer.text)
        return [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(
            s.value for s in samples() if s.name == name and labels.items() <= s.labels.items()
        )

    with books.agent() as http:
        assert (total("veda_ready"), total("veda_calls_total")) == (1, 0)
        sizes = set()
        for index in range(3):
            http.get(f"/page{index}")
            http.get(f"http://n{index}.{DENIED_HOST}/")
            eventually(lambda done=index + 1: total("veda_tool_duration_seconds_count") == done)
            sizes.add(len(samples()))
        assert len(sizes) == 1
        assert total("veda_calls_total", decision="allowed") == 3
        assert total("veda_calls_total", decision="refused", code="NO_MATCHING_RULE") == 3
        books.write(http, "second")
        assert total("veda_verdicts_total", verdict="PASS") == 1
        books.veda("halt")
        eventually(lambda: total("veda_halted") == 1)


def test_support_has_counts_and_no_name_or_argument(busy):
    text = busy.veda("support").stdout
    report = json.loads(text)
    assert report["ledger"]["streams"] == len(busy.streams()) and report["store"]["halts"] == 1
    assert report["configuration"]["keys"]["credential.bearer_env"] == 1
    for private in (HOST, "second", "bot", "ada", "OWN_KEY", "/page", str(busy.veda.folder)):
        assert private not in text


@pytest.mark.parametrize(
    "text",
    ['[credentials.acme-private]\nhost = "a"', "acme-private = 1", 'packs = ["acme-private"'],
    ids=["misspelt section", "unknown key", "not toml"],
)
def test_support_names_nothing_from_a_broken_configuration(veda, text):
    veda.configure(text)
    done = veda("support")
    assert json.loads(done.stdout)["configuration"]["lines_with_mistakes"] == [1]
    assert "acme-private" not in done.stdout + done.stderr
