"""localstripe on loopback and in memory: `stripe_mock.py PORT`.

Its own command listens on every interface, and keeps its state in one file that all users share.
"""

import sys

from aiohttp import web
from localstripe.resources import Store
from localstripe.server import app

Store.dump_to_disk = lambda _: None
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
