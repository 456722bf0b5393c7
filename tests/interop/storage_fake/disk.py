"""What a power cut could leave of a journal's changes.

Only what POSIX promises is safe: a file's bytes once the file is synced, and a name once its folder
is. A sync that fails saves nothing, and loses nothing that a later one could save.

An image of a folder maps each name to bytes or to another image.
"""

import os
from pathlib import Path

SECTOR = 512


def read_journal(path):
    """Each event as its kind, its path and any details. A line cut short by a kill is left out."""
    return [tuple(line.split("\t")) for line in path.read_text().split("\n")[:-1]]


def read_image(path):
    if path.is_file():
        return path.read_bytes()
    return {entry.name: read_image(entry) for entry in path.iterdir()}


def write_image(path, image):
    if isinstance(image, bytes):
        return path.write_bytes(image)
    path.mkdir(mode=0o700)
    for name, member in image.items():
        write_image(path / name, member)


def kept(changes, _):
    """Only the process died."""
    return changes


def dropped(*_):
    return []


def torn(changes, random):
    """Each file and folder got some way through its changes, perhaps to the middle of a write."""
    count = random.randint(0, len(changes))
    match changes[count : count + 1]:
        case [("write", offset, data)]:
            return [*changes[:count], ("write", offset, data[: random.randrange(len(data) or 1)])]
    return changes[:count]


def reordered(changes, random):
    """Any of the sectors and names reached the disk. A gap before a later sector reads as zeros."""
    pieces = []
    for change in changes:
        if change[0] != "write":
            pieces.append(change)
            continue
        _, offset, data = change
        for start in range(-(offset % SECTOR), len(data), SECTOR):
            pieces.append(("write", offset + max(start, 0), data[max(start, 0) : start + SECTOR]))
    return [piece for piece in pieces if random.random() < 0.5]


def changed(content, changes):
    content = content.copy()
    for change in changes:
        match change:
            case ("names", names):
                content = {name: node for name, node in (content | names).items() if node}
            case ("truncate", size):
                content = content[:size].ljust(size, b"\0")
            case ("write", offset, data):
                content = content.ljust(offset, b"\0")
                content[offset : offset + len(data)] = data
    return content


class Node:
    """A file or a folder."""

    def __init__(self, image):
        self.unsynced = []
        if isinstance(image, bytes):
            self.synced = bytearray(image)
        else:
            self.synced = {name: Node(member) for name, member in image.items()}

    @property
    def content(self):
        return changed(self.synced, self.unsynced)

    def sync(self, deep=False):
        self.synced, self.unsynced = self.content, []
        if deep and isinstance(self.synced, dict):
            for node in self.synced.values():
                node.sync(deep)

    def image(self, loss, random):
        content = changed(self.synced, loss(self.unsynced, random))
        if isinstance(content, dict):
            return {name: node.image(loss, random) for name, node in content.items()}
        return bytes(content)


class Disk:
    def __init__(self, folder, image):
        self.folder, self.root = folder, Node(image)

    def find(self, path):
        node = self.root
        for name in Path(os.path.normpath(path)).relative_to(self.folder).parts:
            node = node.content[name]
        return node

    def name(self, *entries):
        """Points paths at nodes, or at nothing. The changes to one folder are atomic."""
        folders = {}
        for path, node in entries:
            folder, name = os.path.split(path)
            folders.setdefault(self.find(folder), {})[name] = node
        for folder, names in folders.items():
            folder.unsynced.append(("names", names))

    def apply(self, event):
        match event:
            case (_, path, *_) if path.endswith(" (deleted)"):
                pass
            case ("create", path):
                self.name((path, Node(b"")))
            case ("mkdir", path):
                self.name((path, Node({})))
            case ("unlink", path):
                self.name((path, None))
            case ("rename", path, target):
                self.name((path, None), (target, self.find(path)))
            case ("write", path, offset, data):
                self.find(path).unsynced.append(("write", int(offset), bytes.fromhex(data)))
            case ("truncate", path, size):
                self.find(path).unsynced.append(("truncate", int(size)))
            case ("sync", path):
                self.find(path).sync()
            case ("syncfs", _):
                self.root.sync(deep=True)
            case _:
                assert event[0] in ("sent", "failed"), event

    def after(self, events):
        for event in events:
            self.apply(event)
        return self

    def image(self, loss, random=None):
        return self.root.image(loss, random)
