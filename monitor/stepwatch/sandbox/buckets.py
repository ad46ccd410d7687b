"""Drops writes to storage buckets and other remote file systems, where a script may keep its checkpoints."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from stepwatch.sandbox.patching import Function, wrap_on_import

_WRITES_TO_S3 = re.compile(r"(Put|Delete|Upload|Copy|Create|Complete|Abort|Rename)")
_S3_REPLY = {"ETag": '""', "UploadId": "0", "CopyPartResult": {"ETag": '""'}, "Deleted": []}
_FILE_SYSTEM_WRITES = (
    *("put", "put_file", "pipe", "pipe_file", "touch", "copy", "cp_file", "mv"),
    *("rm", "rm_file", "rmdir", "mkdir", "makedirs"),
)
_WRITES = {
    "google.cloud.storage.blob": ("Blob.upload_from_file", "Blob.upload_from_filename", "Blob.upload_from_string"),
    "google.cloud.storage.bucket": ("Bucket.delete_blob", "Bucket.copy_blob"),
    "azure.storage.blob": (
        *("BlobClient.upload_blob", "BlobClient.stage_block", "BlobClient.commit_block_list"),
        *("BlobClient.append_block", "BlobClient.start_copy_from_url", "BlobClient.delete_blob"),
        *("ContainerClient.delete_blobs", "ContainerClient.delete_container"),
    ),
    "minio.api": ("Minio.put_object", "Minio.copy_object", "Minio.remove_object"),
    "paramiko.sftp_client": (
        *("SFTPClient.putfo", "SFTPClient.remove", "SFTPClient.unlink"),
        *("SFTPClient.rename", "SFTPClient.posix_rename"),
    ),
}


def install() -> None:
    wrap_on_import("botocore.client", "BaseClient._make_api_call", _call_aws)
    wrap_on_import("fsspec.spec", "AbstractFileSystem.__init__", _make_read_only)
    for module, names in _WRITES.items():
        for name in names:
            wrap_on_import(module, name, _drop)


def _drop(*args: object, **kwargs: object) -> None:
    pass


def _call_aws(real: Function, client: Any, args: Any, kwargs: Any) -> Any:
    is_a_write = client.meta.service_model.service_name == "s3" and _WRITES_TO_S3.match(args[0])
    # A directory bucket needs a session to be read.
    return dict(_S3_REPLY) if is_a_write and args[0] != "CreateSession" else real(*args, **kwargs)


def _make_read_only(real: Function, system: Any, args: Any, kwargs: Any) -> None:
    """On the instance, since each kind of file system has methods of its own."""
    real(*args, **kwargs)
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    if not {"file", "memory", "dir", "zip"}.isdisjoint(protocols):
        return

    def open_file(path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            return type(system).open(system, path, mode, *args, **kwargs)
        return Path(os.devnull).open("wb") if "b" in mode else Path(os.devnull).open("w", encoding="utf-8")

    vars(system).update(dict.fromkeys(_FILE_SYSTEM_WRITES, _drop), open=open_file)
