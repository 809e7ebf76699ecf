import subprocess
import sys

import psutil
import pytest

from deployments.stack import services
from deployments.stack.servers import is_healthy
from tests.support.stack import find_free_ports, is_alive, wait_until

pytestmark = pytest.mark.integration


def get_web_server_arguments(port):
    return ["http.server", "--bind", "127.0.0.1", str(port)]


def test_a_dead_service_is_started_again(monkeypatch):
    monkeypatch.setattr(services, "RESTART_DELAY_SECONDS", 0)
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with services.Service("web", get_web_server_arguments(port)) as service:
        service.wait_until(lambda: is_healthy(url))
        (first_process,) = [
            child for child in psutil.Process().children() if str(port) in child.cmdline()
        ]
        first_process.kill()
        wait_until(lambda: not is_healthy(url))

        wait_until(lambda: service.restart_if_dead() or is_healthy(url), timeout=60)

    assert not is_healthy(url)


def test_a_service_ends_when_its_parent_is_killed():
    (port,) = find_free_ports(1)
    code = "from deployments.stack.services import Service\n"
    code += f"with Service('web', {get_web_server_arguments(port)}): input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as parent:
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"))
        (service,) = psutil.Process(parent.pid).children()
        parent.kill()

    wait_until(lambda: not is_alive(service), timeout=60)
