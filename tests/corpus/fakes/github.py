"""GitHub, for one repository: issues, comments, pull requests and contents."""

import hashlib
from base64 import b64decode, encodebytes

from .base import Answer, Fake, Rejected, require, rfc3339, route

REPO = "/repos/acme/shop"


def blob(file):
    content = file["text"].encode()
    sha = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    wrapped = encodebytes(content).decode()
    return {
        "type": "file",
        "path": file["path"],
        "sha": sha,
        "encoding": "base64",
        "content": wrapped,
    }


class GitHub(Fake):
    recipe = "github"
    bookkeeping = ("updated_at", "state_reason")

    def is_withdrawn(self, thing):
        return thing.get("state") == "closed" and not thing.get("merged")

    def dispatch(self, request):
        if not request.author:
            raise Rejected(403, "Please make sure your request has a User-Agent header")
        return super().dispatch(request)

    def create(self, request, kind, members):
        number, now = next(self.serial), rfc3339(self.now())
        thing = {"id": 9000 + number, "body": None, "created_at": now, "updated_at": now} | members
        if kind != "comment":
            thing |= {"number": number, "state": "open", "title": thing["title"].strip()}
        return Answer(self.add(request, kind, thing.get("number", thing["id"]), thing), 201)

    def edit(self, request, kind, id):
        self.find(kind, id).update(request.args, updated_at=rfc3339(self.now()))
        return self.things[kind, id]

    @route("POST", f"{REPO}/issues", args="title body labels")
    def open_issue(self, request):
        require(request.args, "title")
        labels = [
            label if isinstance(label, dict) else {"name": label}
            for label in request.args.get("labels", [])
        ]
        return self.create(request, "issue", request.args | {"labels": labels})

    @route("POST", f"{REPO}/pulls", args="title body head base draft")
    def open_pull(self, request):
        require(request.args, "title", "head", "base")
        ends = {
            end: {"ref": request.args[end], "label": f"acme:{request.args[end]}"}
            for end in ("head", "base")
        }
        return self.create(request, "pull", request.args | ends | {"merged": False})

    @route("POST", rf"{REPO}/issues/(\d+)/comments", args="body")
    def comment(self, request, number):
        require(request.args, "body")
        return self.create(
            request, "comment", request.args | {"issue_url": f"{REPO}/issues/{number}"}
        )

    @route("GET", rf"{REPO}/(?:issues/)?(issue|pull|comment)s/(\d+)")
    def read(self, request, kind, id):
        return self.find(kind, id)

    @route("PATCH", rf"{REPO}/(issue|pull)s/(\d+)", args="title body state state_reason")
    def update(self, request, kind, number):
        return self.edit(request, kind, number)

    @route("PUT", rf"{REPO}/pulls/(\d+)/merge-async")
    def queue_merge(self, request, number):
        self.find("pull", number)
        return Answer({"status": "pending"}, 202)

    @route("PATCH", rf"{REPO}/issues/comments/(\d+)", args="body")
    def update_comment(self, request, id):
        return self.edit(request, "comment", id)

    @route("DELETE", rf"{REPO}/issues/comments/(\d+)")
    def delete_comment(self, request, id):
        self.remove("comment", id)
        return Answer(status=204)

    @route("GET", f"{REPO}/(issue|pull)s", query="state sort direction per_page page")
    def list_numbered(self, request, kind):
        # The list of issues includes pull requests.
        state = request.query.get("state", "open")
        things = [t for t in self.newest_first(kind, "pull") if state in ("all", t["state"])]
        return self.linked_page(
            request, things[:: -1 if request.query.get("direction") == "asc" else 1]
        )

    @route("GET", rf"{REPO}/issues/(\d+)/comments", query="since per_page page")
    def list_comments(self, request, number):
        comments = [
            comment
            for comment in reversed(self.newest_first("comment"))
            if comment["issue_url"].endswith(f"/{number}")
            and comment["updated_at"] >= request.query.get("since", "")
        ]
        return self.linked_page(request, comments)

    @route("GET", f"{REPO}/contents/(.+)", query="ref")
    def read_file(self, request, path):
        return blob(self.find("content", path))

    @route("PUT", f"{REPO}/contents/(.+)", args="message content sha branch")
    def write_file(self, request, path):
        require(request.args, "message", "content")
        existed = ("content", path) in self.things
        if existed:
            self.check_sha(request, path)
        file = {"path": path, "text": b64decode(request.args["content"], validate=True).decode()}
        return Answer(
            {"content": blob(self.add(request, "content", path, file))}, 200 if existed else 201
        )

    @route("DELETE", f"{REPO}/contents/(.+)", args="message sha branch")
    def delete_file(self, request, path):
        require(request.args, "message")
        self.check_sha(request, path)
        self.remove("content", path)
        return {"content": None}

    def check_sha(self, request, path):
        if request.args.get("sha") != blob(self.find("content", path))["sha"]:
            raise Rejected(409 if "sha" in request.args else 422, f"{path} does not match")
