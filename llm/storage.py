"""Local paths and object-store URIs behind one small type."""

import contextlib
import functools
import hashlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from llm.errors import UserError, require

CONNECTIONS = 64  # An object store answers slowly, but many requests at once.
S3_ATTEMPTS = 10  # With its backoff, about a minute.
HASHED_WHOLE_BYTES = 256 << 20
HASHED_END_BYTES = 64 << 10


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder. It is absolute, so it means the same in every worker."""

    uri: str

    @staticmethod
    def of(path: str | os.PathLike[str]) -> Location:
        text = os.fspath(path)
        if "://" not in text:
            return Location(os.path.abspath(os.path.expanduser(text)))
        parts = urlsplit(text)
        if parts.scheme == "file":
            return Location.of(unquote(parts.path))
        # A URI is written to logs and to config.yaml, so it must hold no secret.
        require(
            not parts.query and not parts.password,
            f"a {parts.scheme}:// URI takes no credentials or options: set them in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL",
        )
        return Location(text.rstrip("/"))

    def __truediv__(self, name: str) -> Location:
        return Location(posixpath.join(self.uri, name))

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.uri))

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    def is_file(self) -> bool:
        return bool(self._info().type == fs.FileType.File)

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def size(self) -> int:
        return int(self._info().size)

    def children(self) -> list[Location]:
        return sorted(self / info.base_name for info in self._list(recursive=False))

    def files(self) -> dict[Location, int]:
        """The size of this file, or of every file below this folder but the hidden ones."""
        if self.is_file():
            return {self: self.size()}
        root = self._resolve()[1]
        sizes = {
            posixpath.relpath(info.path, root): info.size
            for info in self._list(recursive=True)
            if info.is_file
        }
        return {self / name: sizes[name] for name in sorted(sizes) if "/." not in f"/{name}"}

    def open(self) -> pa.NativeFile:
        filesystem, path = self._resolve()
        return filesystem.open_input_file(path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_range(self, start: int, stop: int) -> bytes:
        with self.open() as file:
            return bytes(file.read_at(stop - start, start))

    def read_text(self) -> str:
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeError:
            raise UserError(f"{self} is not UTF-8 text") from None

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise UserError(f"{self} is not valid JSON: {error}") from None

    def write(self, data: bytes | pa.Buffer) -> None:
        """Write the whole file or none of it."""
        if not self.is_local:  # An object appears only when its upload completes.
            filesystem, path = self._resolve()
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(data)
            return
        target = Path(self.uri)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
            folder = os.open(target.parent, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some network filesystems cannot.
                os.fsync(folder)
            os.close(folder)
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write((json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def delete(self) -> None:
        filesystem, path = self._resolve()
        if self.is_folder():
            filesystem.delete_dir(path)
        elif self.is_file():
            filesystem.delete_file(path)

    def _resolve(self) -> tuple[fs.FileSystem, str]:
        if self.is_local:
            return fs.LocalFileSystem(), self.uri
        scheme, _, rest = self.uri.partition("://")
        bucket, _, key = rest.partition("/")
        filesystem, root = _connect(f"{scheme}://{bucket}")
        return filesystem, posixpath.join(root, key).rstrip("/")

    def _info(self) -> fs.FileInfo:
        filesystem, path = self._resolve()
        return filesystem.get_file_info(path)

    def _list(self, recursive: bool) -> list[fs.FileInfo]:
        filesystem, path = self._resolve()
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        return list(filesystem.get_file_info(selector))


def fingerprint(files: dict[Location, int]) -> str:
    """A digest of the files' contents: of all their bytes, or of their ends if they are many."""
    whole = sum(files.values()) <= HASHED_WHOLE_BYTES
    digest = hashlib.sha256()
    for location, size in files.items():
        with location.open() as file:
            digest.update(size.to_bytes(8, "little"))
            for part in [file.read()] if whole else _ends(file, size):
                digest.update(part)
    return digest.hexdigest()[:16]


def _ends(file: pa.NativeFile, size: int) -> Iterable[bytes]:
    length = min(size, HASHED_END_BYTES)
    return file.read_at(length, 0), file.read_at(length, size - length)


@functools.cache
def _connect(bucket: str) -> tuple[fs.FileSystem, str]:
    """Both stores' clients retry passing errors. That of S3 gives up too soon by default."""
    scheme, _, name = bucket.partition("://")
    try:
        if scheme == "hf":
            from huggingface_hub import HfFileSystem

            return fs.PyFileSystem(fs.FSSpecHandler(HfFileSystem())), name
        if scheme != "s3":
            filesystem, root = fs.FileSystem.from_uri(bucket)
            return filesystem, root
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = None if endpoint else fs.resolve_s3_region(name)
        pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))  # It limits those too.
        retries = fs.AwsStandardS3RetryStrategy(max_attempts=S3_ATTEMPTS)
        return fs.S3FileSystem(
            region=region, endpoint_override=endpoint, retry_strategy=retries
        ), name
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"cannot reach {bucket}: {error}") from None
