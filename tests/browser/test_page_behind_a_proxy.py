"""The page behind nginx on loopback, under a prefix."""

import os
import shutil
import socket
import subprocess

import pytest
from playwright.sync_api import expect
from web_tools import ask

from browser.console import PREFIX

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port};
        location {prefix}/ {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
            proxy_read_timeout 1s;
        }}
    }}
}}
"""

pytestmark = pytest.mark.skipif(NGINX is None, reason="nginx is not on PATH")


def put_behind_nginx(console, folder, prefix):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = CONFIGURATION.format(port=port, prefix=prefix, upstream=console.url)
    (folder / "nginx.conf").write_text(text)
    command = [NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    proxy = console.stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
    console.stack.callback(proxy.kill)
    assert any(b"event method" in line for line in proxy.stderr)  # it says so once it listens
    console.url = f"http://127.0.0.1:{port}{prefix}/"


@pytest.mark.parametrize("prefix", [PREFIX, "/ops/creche"], ids=["kept", "rewritten"])
def test_an_operator_follows_a_link_and_answers(page, console, tmp_path, prefix):
    console.start()
    task = console.spawn(ask(), "Deploy")
    console.until("waiting")
    put_behind_nginx(console, tmp_path, prefix)
    console.url = console.url.rstrip("/")  # as people type it
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    console.open(task=task.id)
    console.wait()
    console.button("Approve").click()
    assert console.call(task.result) == "[True]"
    assert {url[: len(console.url)] for url in requests} == {console.url}


def test_the_proxys_own_error_page_is_not_shown(page, console, tmp_path):
    console.start()
    put_behind_nginx(console, tmp_path, PREFIX)
    console.open()
    console.stalled = "/api/"
    with page.expect_response(lambda response: response.status == 504):
        console.wait()
    expect(page.locator(".banner b")).to_have_text("Cannot reach the server.")
