"""An S3 server on this machine, for the benchmarks and the tests."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import boto3

BUCKET = "packs"


@contextmanager
def local_s3() -> Iterator[None]:
    """Run moto's server with one bucket, and send every S3 client to it alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: one for name, one in os.environ.items() if not name.startswith("AWS_")}
    environment |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",  # boto3
        "AWS_ENDPOINT": f"http://127.0.0.1:{port}",  # obstore
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = subprocess.DEVNULL
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        subprocess.Popen(command, stdout=quiet, stderr=quiet) as server,
    ):
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise RuntimeError("moto's server did not start. Install the extra dev.")
                time.sleep(0.05)
            boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
            yield
        finally:
            server.kill()


def upload(folder: Path, name: str) -> str:
    """Copy a folder to the bucket, and give its URL."""
    client = boto3.Session().client("s3")
    for path in filter(Path.is_file, folder.rglob("*")):
        key = f"{name}/{path.relative_to(folder).as_posix()}"
        client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
    return f"s3://{BUCKET}/{name}"


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
