"""A company's Prefect and MLflow servers: started by their own commands, with sign-in required."""

import contextlib
import secrets

import httpx

from deployments.stack.servers import is_healthy
from tests.support.stack import PrefectApi, Terminal, find_free_ports, wait_until

MLFLOW_USER = "analyst"  # Not an administrator.
_MLFLOW_AUTH_CONFIG = """[mlflow]
default_permission = READ
database_uri = sqlite:///auth.db
admin_username = admin
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 3600
"""


class ExistingServers(PrefectApi):
    """`prefect_env` and `mlflow_env` are the variables with which a user reaches each server."""

    def __init__(self, directory, prefect_port, mlflow_port):
        secret = f"operator:{secrets.token_hex(12)}"
        super().__init__(f"http://127.0.0.1:{prefect_port}", secret, uses_csrf=False)
        self.directory, self.mlflow_url = directory, f"http://127.0.0.1:{mlflow_port}"
        self.mlflow_password = secrets.token_hex(12)
        self.prefect_env = {
            "PREFECT_API_URL": f"{self.prefect_url}/api",
            "PREFECT_API_AUTH_STRING": secret,
        }
        self.mlflow_env = {
            "MLFLOW_TRACKING_URI": self.mlflow_url,
            "MLFLOW_TRACKING_USERNAME": MLFLOW_USER,
            "MLFLOW_TRACKING_PASSWORD": self.mlflow_password,
        }
        self.env = self.prefect_env | self.mlflow_env

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        url = self.mlflow_url.replace("://", f"://{MLFLOW_USER}:{self.mlflow_password}@")
        return MlflowClient(url, url)

    def create_terminal(self, directory, env=None):
        """Return a shell with its own home, configured for both servers."""
        return Terminal(directory, self.env | (env or {}))

    @contextlib.contextmanager
    def run_worker(self, directory, pool="cpu", env=None):
        """Run a plain `prefect worker start` with its own home. The pool must exist."""
        terminal = self.create_terminal(
            directory, {"PREFECT_WORKER_QUERY_SECONDS": "1", **(env or {})}
        )
        arguments = ("worker", "start", "--pool", pool, "--install-policy", "never")
        with terminal.run_in_background(*arguments, program="prefect") as worker:
            yield worker


@contextlib.contextmanager
def run_existing_servers(directory):
    prefect_port, mlflow_port = find_free_ports(2)
    servers = ExistingServers(directory, prefect_port, mlflow_port)
    admin_password = secrets.token_hex(12)
    prefect = Terminal(
        directory / "prefect",
        {"PREFECT_SERVER_API_AUTH_STRING": servers.secret, "PREFECT_SERVER_UI_ENABLED": "false"},
    )
    mlflow = Terminal(
        directory / "mlflow",
        {
            "MLFLOW_AUTH_CONFIG_PATH": "auth.ini",
            "MLFLOW_AUTH_ADMIN_PASSWORD": admin_password,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_ENABLE_AI_GATEWAY": "false",
        },
    )
    (mlflow.directory / "auth.ini").write_text(_MLFLOW_AUTH_CONFIG)
    prefect_arguments = f"server start --host 127.0.0.1 --port {prefect_port}"
    mlflow_arguments = (
        f"server --host 127.0.0.1 --port {mlflow_port} --workers 1 --app-name basic-auth "
        "--backend-store-uri sqlite:///mlflow.db"
    )
    with (
        prefect.run_in_background(*prefect_arguments.split(), program="prefect") as prefect_server,
        mlflow.run_in_background(*mlflow_arguments.split(), program="mlflow") as mlflow_server,
    ):
        _wait_until_healthy(prefect_server, f"{servers.prefect_url}/api/health")
        _wait_until_healthy(mlflow_server, f"{servers.mlflow_url}/health")
        httpx.post(
            f"{servers.mlflow_url}/api/2.0/mlflow/users/create",
            json={"username": MLFLOW_USER, "password": servers.mlflow_password},
            auth=("admin", admin_password),
            timeout=60,
        ).raise_for_status()
        try:
            yield servers
        finally:
            # `mlflow server` does not pass a signal on to its child, which holds the port.
            for server in (prefect_server, mlflow_server):
                server.kill_process_tree()


def _wait_until_healthy(server, url):
    wait_until(lambda: server.popen.poll() is not None or is_healthy(url))
    assert server.popen.poll() is None, server.output
