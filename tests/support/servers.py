"""A real PostgreSQL and a real S3 server, on loopback, for the length of a `with` block."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.stack import find_free_ports, wait_until


@contextlib.contextmanager
def run_postgresql(*databases):
    """Yield a URL, with a password, for each of these new databases."""
    debian_programs = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or next(reversed(debian_programs), None)):
        pytest.skip("PostgreSQL's initdb is not installed")
    programs, password, (port,) = (
        Path(initdb).resolve().parent,
        secrets.token_hex(12),
        find_free_ports(1),
    )
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(password)

        def run_program(program, *arguments):
            command, env = [programs / program, *arguments], {"PGPASSWORD": password}
            subprocess.run(command, user=user, cwd=directory, env=env, check=True)

        run_program(
            "initdb", "-D", "db", "-U", "me", "--pwfile=password", "-A", "scram-sha-256", "-N"
        )
        options = f"-h 127.0.0.1 -p {port} -k '' -F"
        run_program("pg_ctl", "-D", "db", "-l", "log", "-o", options, "--wait", "start")
        try:
            for name in databases:
                run_program(
                    "createdb",
                    "-h",
                    "127.0.0.1",
                    "-p",
                    str(port),
                    "-U",
                    "me",
                    "-T",
                    "template0",
                    "-E",
                    "UTF8",
                    name,
                )
            yield [f"postgresql://me:{password}@127.0.0.1:{port}/{name}" for name in databases]
        finally:
            run_program("pg_ctl", "-D", "db", "-m", "immediate", "stop")


@contextlib.contextmanager
def run_s3_server(directory, bucket):
    """Yield a client of a SeaweedFS server with this bucket, and the variables that reach it."""
    if not (weed := shutil.which("weed")):
        pytest.skip("SeaweedFS's weed is not on PATH")
    key, secret = "tests", secrets.token_hex(12)
    identity = {
        "name": key,
        "credentials": [{"accessKey": key, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    directory.mkdir()
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    components = ("master", "volume", "filer", "s3")
    names = [f"{component}.port{suffix}" for component in components for suffix in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = {
        **ports,
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
        "dir": ".",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        pytest.MonkeyPatch.context() as patch,
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        client = boto3.Session(key, secret).client(
            "s3", endpoint_url=endpoint, config=Config(retries={"total_max_attempts": 1})
        )

        def has_bucket():
            assert server.poll() is None, (directory / "log").read_text()
            with contextlib.suppress(BotoCoreError, ClientError):
                return client.create_bucket(Bucket=bucket)

        try:
            wait_until(has_bucket)
            yield client, variables
        finally:
            server.kill()
            for port in ports.values():
                for socket_file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    socket_file.unlink()
