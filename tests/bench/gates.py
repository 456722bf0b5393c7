"""POSTs that are echoed, under default settings and with every optional gate on."""

import json
import secrets
from dataclasses import replace
from http import HTTPStatus

import loads
from contestants import Traffic
from messages import sized_document
from processes import Failure
from results import Sample
from testbed import Testbed
from veda_home import Tables

ELSEWHERE = "elsewhere.example.test"
SECRET = secrets.token_hex(20)
TEST_CARD = "4242 4242 4242 4242"


def default(size: int, connections: int) -> Traffic:
    load = loads.wrk(sized_document(size), connections=connections)
    return Traffic(load, "/echo", rule={"irreversible": True})


def tables(bed: Testbed) -> Tables:
    classes = ["card", "national_id", "health_id"]
    return {
        "credential.other": {"host": ELSEWHERE, "bearer_file": str(bed.write("secret", SECRET))},
        "[data_class]": {"name": "personal", "detect": classes, "host": ELSEWHERE},
        "[budget]": {"name": "calls", "method": "POST", "max": 10**12, "every": "1h"},
    }


def all_on(size: int, connections: int) -> Traffic:
    plain = default(size, connections)

    def load(bed: Testbed, route: loads.Route) -> Sample:
        for text in SECRET, TEST_CARD:
            if loads.status_of(route, json.dumps({"text": text})) != HTTPStatus.FORBIDDEN:
                raise Failure(f"the gates let {text} through")
        return plain.load(bed, route)

    return replace(plain, load=load, rule={**plain.rule, "results": "redact"}, tables=tables)
