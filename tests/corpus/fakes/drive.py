"""Google Drive. A file's bytes are kept as text under `content`."""

import email
import hashlib
import json
import re

from .base import Answer, Rejected, merged, only, rfc3339, route
from .google import Google

WRITABLE = "name description mimeType properties appProperties starred trashed"
ON_CREATION = f"{WRITABLE} parents createdTime"
READABLE = f"{ON_CREATION} id kind sha256Checksum".split()
COMMON = "fields supportsAllDrives"


def show(file, fields=None):
    fields = (fields or "kind,id,name,mimeType").split(",")
    only(dict.fromkeys(fields), READABLE)
    if "content" in file:
        file = file | {"sha256Checksum": hashlib.sha256(file["content"].encode()).hexdigest()}
    return {name: file[name] for name in fields if file.get(name, {}) != {}}


class Drive(Google):
    recipe = "drive"
    searches_all_drives = True

    def is_withdrawn(self, thing):
        return thing["trashed"]

    def store(self, request, members):
        pairs = members.get("properties", {}).items()
        if any(len(key) + len(value) > 124 for key, value in pairs):
            raise Rejected(403, "propertyLengthLimitExceeded")
        file = {
            "kind": "drive#file",
            "id": f"1Fi{next(self.serial):06}",
            "name": "Untitled",
            "mimeType": "application/octet-stream",
            "parents": ["root"],
            "starred": False,
            "trashed": False,
            "properties": {},
            "createdTime": rfc3339(self.now(), "milliseconds"),
        }
        self.add(request, "file", file["id"], file := file | members)
        return show(file, request.query.get("fields"))

    @route("POST", "/drive/v3/files", query=COMMON, args=ON_CREATION)
    def create(self, request):
        return self.store(request, request.args)

    @route("POST", "/upload/drive/v3/files", query=f"{COMMON} uploadType", args=None)
    def upload(self, request):
        if request.query.get("uploadType") == "media":
            return self.store(request, {"content": request.body.decode()})
        head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        message = email.message_from_bytes(head + request.body)
        if request.query.get("uploadType") != "multipart" or not message.is_multipart():
            raise Rejected(400, "badContent")
        metadata, content = (part.get_payload() for part in message.get_payload())
        only(json.loads(metadata), ON_CREATION.split())
        return self.store(request, json.loads(metadata) | {"content": content})

    @route("PATCH", r"/drive/v3/files/(\w+)", query=COMMON, args=WRITABLE)
    def update(self, request, id):
        self.things["file", id] = {"properties": {}} | merged(self.find("file", id), request.args)
        return show(self.things["file", id], request.query.get("fields"))

    @route("PATCH", r"/upload/drive/v3/files/(\w+)", query=f"{COMMON} uploadType", args=None)
    def replace(self, request, id):
        self.find("file", id)["content"] = request.body.decode()
        return show(self.things["file", id], request.query.get("fields"))

    @route("DELETE", r"/drive/v3/files/(\w+)", query=COMMON)
    def delete(self, request, id):
        self.remove("file", id)
        return Answer(status=204)

    @route("GET", r"/drive/v3/files/(\w+)", query=f"{COMMON} alt")
    def read(self, request, id):
        file = self.find("file", id)
        if request.query.get("alt") == "media":
            return Answer(file["content"].encode(), headers={"Content-Type": file["mimeType"]})
        return show(file, request.query.get("fields"))

    @route("GET", "/drive/v3/files", f"{COMMON} q pageSize pageToken includeItemsFromAllDrives")
    def search(self, request):
        term = re.fullmatch(r"properties has \{key='(\w+)' and value='(\w+)'\}", request.query["q"])
        fields = re.search(r"files\((.*)\)", request.query["fields"])
        if not term or not fields:
            raise Rejected(400, "invalid")
        files = [
            show(file, fields[1])
            for file in self.newest_first("file")
            if file["properties"].get(term[1]) == term[2]
        ]
        page = self.token_page(
            request, "files", files[: None if self.searches_all_drives else 1], "pageSize"
        )
        page["incompleteSearch"] = not self.searches_all_drives
        return {name: value for name, value in page.items() if name in request.query["fields"]}
