"""HTTP calls as an agent makes them, directly or through the proxy."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

from fakes.base import AGENT_TOKEN, FORM, Answer


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: bytes = b""
    headers: dict = field(default_factory=dict)

    def with_headers(self, headers):
        return replace(self, headers=self.headers | headers)

    def send(self, host, author, proxy=None):
        headers = {"Authorization": f"Bearer {AGENT_TOKEN}", "User-Agent": author} | self.headers
        with closing(http.client.HTTPConnection(proxy or host, timeout=60)) as connection:
            target = f"http://{host}{self.path}" if proxy else self.path
            connection.request(self.method, target, self.body, headers)
            response = connection.getresponse()
            body = response.read()
        is_json = body and "json" in response.headers.get_content_type()
        return Answer(json.loads(body) if is_json else body, response.status, response.headers)


def given(members):
    return {name: value for name, value in members.items() if value is not None}


def as_json(method, path, **members):
    body = json.dumps(given(members)).encode()
    return Call(method, path, body, {"Content-Type": "application/json"})


def as_form(path, **members):
    """One level of nesting is written as `a[b]=c`."""
    pairs = {}
    for name, value in given(members).items():
        is_nested = isinstance(value, dict)
        pairs |= {f"{name}[{k}]": v for k, v in value.items()} if is_nested else {name: value}
    return Call("POST", path, urlencode(pairs).encode(), {"Content-Type": FORM})
