"""An MCP server that no built-in recipe knows: `notes_mcp.py FILE`.

It reports success for a note titled "lost", and does not keep it.
"""

import json
import sys
import time
import uuid
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server, file = MCPServer("notes"), Path(sys.argv[1])


def notes():
    return json.loads(file.read_text())


@server.tool()
def add_note(title: str, text: str) -> str:
    note = {"id": uuid.uuid4().hex, "title": title, "text": text, "created": int(time.time())}
    if title != "lost":
        file.write_text(json.dumps([*notes(), note]))
    return json.dumps(note)


@server.tool()
def list_notes() -> str:
    return json.dumps({"notes": notes()})


@server.tool()
def delete_note(id: str) -> str:
    file.write_text(json.dumps([note for note in notes() if note["id"] != id]))
    return "deleted"


server.run()
