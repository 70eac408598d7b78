"""What is particular to the plain client: threads, forks, timeouts and the process's exit."""

import concurrent.futures
import gc
import subprocess
import sys
import textwrap
import threading

import pytest
from programs.client_app import write

import creche


def run(state, program):
    code = f"import os, sys, creche\nclient = creche.Client({str(state)!r})\n"
    # Python warns of any fork in a process that has threads.
    flags = ["-X", "dev", "-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    command = [sys.executable, *flags, "-c", code + textwrap.dedent(program)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "creche-client"]


def test_a_timeout_leaves_the_task_and_the_feed_as_they_were(state):
    with creche.Client(state) as client:
        handle = client.session("me").spawn(write("Bees"))
        with pytest.raises(TimeoutError, match="still queued"):
            handle.result(timeout=0.01)
        first = next(client.events())
        events = client.events(after=first.cursor, timeout=0)
        with pytest.raises(TimeoutError):
            next(events)
        client.cancel(handle.id)
        assert handle.wait(timeout=0).status == "cancelled"
        assert next(events).cursor > first.cursor


def test_threads_share_a_client(state):
    with creche.Client(state) as client, concurrent.futures.ThreadPoolExecutor(8) as pool:

        def spawn(number):
            handle = client.session("me").spawn(write("Bees", number % 50), key=str(number % 50))
            return client.get(handle.id).task_id

        assert len(set(pool.map(spawn, range(100)))) == len(client.list()) == 50


def test_closing_ends_a_wait_on_another_thread_and_refuses_more(state):
    client = creche.Client(state)
    me = client.session("me")
    handle = me.spawn(write("Bees"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(handle.wait)
        client.list()
        client.close()
        assert isinstance(waiting.exception(), creche.HostClosed)
    with pytest.raises(creche.HostClosed, match="client is closed"):
        me.spawn(write("Bees"))
    assert client_threads() == []


def test_a_client_that_is_dropped_lasts_as_long_as_its_handles(state):
    handle = creche.Client(state).session("me").spawn(write("Bees"))
    assert client_threads() == []
    gc.collect()
    assert handle.cancel().status == "cancelled"
    del handle
    gc.collect()
    assert client_threads() == []


def test_a_directory_that_cannot_be_used_is_tried_again(state):
    state.write_text("a file")
    with creche.Client(state) as client:
        for call in (client.list, lambda: client.session("me").spawn("write")):
            with pytest.raises(creche.StorageError, match="must be a directory"):
                call()
        state.unlink()
        assert client.list() == []


def test_forked_workers_use_a_client_that_their_parent_is_using(state):
    program = """
        me = client.session("me")
        first = me.spawn("write")
        client.list()
        children = []
        for number in range(3):
            if not (pid := os.fork()):
                if number:  # one never uses it
                    assert all(me.get(me.spawn("write").id) for _ in range(10))
                    assert client.get(first.id)
                sys.exit()
            children.append(pid)
            me.spawn("write")
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        me.spawn("write")
        print(len(client.list()))
    """
    assert run(state, program) == "25\n"
    assert [path.name for path in state.iterdir()] == ["ledger.sqlite"]


def test_ctrl_c_ends_a_wait_and_the_client_goes_on(state):
    program = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        handle = client.session("me").spawn("write")
        client.list()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            handle.wait()
        except KeyboardInterrupt:
            print(client.get(handle.id).status)
    """
    assert run(state, program) == "queued\n"
