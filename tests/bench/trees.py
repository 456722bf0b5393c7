"""Folders of generated files, and the means to change and compare them."""

import hashlib
import os
import random
from dataclasses import dataclass
from pathlib import Path

from testbed import Testbed

FILES_PER_FOLDER = 100
FEW = 10
CHUNK_BYTES = 1 << 20
# Old enough that git trusts its index.
MODIFIED = 1_600_000_000


@dataclass(frozen=True)
class Tree:
    """Files of random bytes, so that nothing is saved by compression or by finding duplicates."""

    files: int
    file_bytes: int

    def plant(self, bed: Testbed) -> Path:
        """Made once for a row. Its contestants leave the same names and sizes behind."""
        root = bed.row_scratch / "tree"
        if root.exists():
            return root
        files = bed.scaled(self.files) if self.files > 1 else 1
        size = self.file_bytes if self.files > 1 else bed.scaled(self.file_bytes)
        source = random.Random(0)
        for number in range(files):
            path = root / f"folder-{number // FILES_PER_FOLDER}/file-{number}"
            if number % FILES_PER_FOLDER == 0:
                path.parent.mkdir(parents=True)
            with path.open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(source.randbytes(min(CHUNK_BYTES, size - offset)))
            os.utime(path, (MODIFIED, MODIFIED))
        return root


def few_files(root: Path) -> list[Path]:
    """Ten files from all over the tree, or all that it has."""
    paths = sorted(f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names)
    return [Path(path) for path in paths[:: max(1, len(paths) // FEW)]]


def change_few(root: Path) -> None:
    for path in few_files(root):
        with path.open("r+b") as file:
            file.write(os.urandom(16))


def fingerprint(root: Path) -> str:
    """A digest of every name, mode and content."""
    whole = hashlib.sha256()
    for folder, inner, names in os.walk(root):
        inner.sort()
        whole.update(f"{folder} {os.lstat(folder).st_mode}\0".encode())
        for name in sorted(names):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                whole.update(f"{name} {status.st_mode} {status.st_size}\0".encode())
                while chunk := file.read(CHUNK_BYTES // 16):
                    whole.update(chunk)
    return whole.hexdigest()
