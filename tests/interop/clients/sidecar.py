"""Clients that are pointed at a `veda serve` by hand, down to a bare socket."""

import asyncio
import socket
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPResponse

import requests
import websockets
from harness import program
from origin import HOST

PATIENCE = 10


class Sidecar:
    def __init__(self, veda):
        ready = veda.serve()
        self.veda, self.process, self.ca = veda, ready["process"], ready["ca"]
        self.address = ready["proxy"]
        self.url = f"http://{self.address}"

    def curl(self, *words, status=0):
        """What curl printed. A later `--cacert` or `--proxy` replaces the sidecar's."""
        command = [program("curl"), "-sS", "--proxy", self.url, "--cacert", self.ca, *words]
        options = {"env": self.veda.env, "cwd": self.veda.work, "timeout": 60}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return done.stdout

    def request(self, method, url, **options):
        with requests.Session() as session:
            session.trust_env = False
            session.proxies, session.verify = {"all": self.url}, self.ca
            return session.request(method, url, timeout=PATIENCE, **options)

    def context(self):
        return ssl.create_default_context(cafile=self.ca)

    def websocket(self, url):
        return closing(WebSocket(url, proxy=self.url, ssl=self.context()))

    def ask_to_connect(self, target):
        """The socket, and the head of the answer to `CONNECT target`."""
        host, port = self.address.split(":")
        connection = socket.create_connection((host, port), PATIENCE)
        connection.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        return connection, read_head(connection)

    def connect(self, target=f"{HOST}:443"):
        connection, head = self.ask_to_connect(target)
        assert head.startswith("HTTP/1.1 200"), head
        return connection

    def handshake(self, context=None, name=HOST):
        """TLS for `name`, inside a `CONNECT` to the origin."""
        return (context or self.context()).wrap_socket(self.connect(), server_hostname=name)


class WebSocket:
    """The asyncio client, made blocking: the threaded one can hang over TLS, with no proxy too."""

    def __init__(self, url, **options):
        self.loop = asyncio.new_event_loop()
        self.connection = self.wait(websockets.connect(url, **options))

    def wait(self, step):
        return self.loop.run_until_complete(asyncio.wait_for(step, PATIENCE))

    def echo(self, message):
        self.wait(self.connection.send(message))
        return self.receive()

    def receive(self):
        return self.wait(self.connection.recv())

    def ping(self):
        self.wait(self.wait(self.connection.ping()))

    def hang_up(self):
        """The code that the server answered with."""
        self.wait(self.connection.close())
        return self.connection.close_code

    def close(self):
        self.hang_up()
        self.loop.close()


def read_head(connection):
    """Reads an answer's head, and not a byte more."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = connection.recv(1)
        assert byte, f"the connection closed after {head}"
        head += byte
    return head.decode()


def read_answer(connection):
    answer = HTTPResponse(connection)
    answer.begin()
    return answer


def get(connection, path="/", host=HOST):
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    return read_answer(connection)
