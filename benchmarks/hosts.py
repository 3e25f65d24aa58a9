"""Several hosts on one machine, each with its own name, processes, and mount of a real network file system.

It needs root, and Debian's sshfs and openssh-sftp-server. MooseFS needs its three packages and iproute2.
"""

import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SFTP_SERVER = Path("/usr/lib/openssh/sftp-server")
_CACHE_SECONDS = 2
_OWN_NAMESPACES = ["unshare", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Linux has no namespace for the date, and libfaketime breaks Python's sleep.
_WRONG_CLOCK = "import time\ntime.time = lambda true_time=time.time: true_time() + {seconds}\n"
_MOOSE_ADDRESS = "192.0.2.1"  # MooseFS refuses 127.0.0.1, so a private network's loopback device gets a second address


@dataclass(frozen=True)
class Storage:
    """Every host sees the shared files under `path`, which is empty outside a host."""

    path: Path
    mount: list
    network: tuple = ()

    def start(self, name, command, days_ahead=0, **options):
        """Start a host that runs one command. Killing the process that is returned kills the whole host at once."""
        if days_ahead:
            startup = self.path.with_name(f"clock{days_ahead}")
            startup.mkdir(exist_ok=True)
            (startup / "sitecustomize.py").write_text(_WRONG_CLOCK.format(seconds=86_400 * days_ahead))
            command = ["env", f"PYTHONPATH={startup}", *command]
        steps = (["hostname", name], self.mount, command)
        script = " && ".join(shlex.join(map(str, words)) for words in steps)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self.network, *_OWN_NAMESPACES, "sh", "-c", f"{script}; exit $?"], **output | options)

    def run(self, name, command, timeout=200, **options):
        with self.start(name, command, **options) as host:
            try:
                output, _ = host.communicate(timeout=timeout)
            finally:
                host.kill()
        return subprocess.CompletedProcess(command, host.returncode, output)


def has_sshfs():
    tools = all(map(shutil.which, ["sshfs", "unshare"])) and SFTP_SERVER.exists()
    return tools and Path("/dev/fuse").exists() and os.geteuid() == 0


@contextmanager
def sshfs(folder):
    """Serve `folder/server` over a pipe, with no socket. Each host caches attributes, listings and missing names."""
    for name in ("server", "shared"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    pipe = folder / "pipe.sh"
    pipe.write_text(f"#!/bin/sh\nexec {SFTP_SERVER}\n")
    pipe.chmod(0o755)
    caches = ("attr_timeout", "entry_timeout", "negative_timeout", "dcache_timeout")
    options = ",".join([f"ssh_command={pipe}", *(f"{name}={_CACHE_SECONDS}" for name in caches)])
    yield Storage(folder / "shared", ["sshfs", "-o", options, f"server:{folder / 'server'}", folder / "shared"])


@contextmanager
def stalled(hosts):
    """The sshfs server answers none of these hosts meanwhile."""
    family = [process for host in hosts for process in psutil.Process(host.pid).children(recursive=True)]
    servers = [process for process in family if _name(process) == SFTP_SERVER.name]
    assert len(servers) == len(hosts)
    for server in servers:
        server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            server.send_signal(signal.SIGCONT)


def _name(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


@contextmanager
def moosefs(folder):
    """Start a MooseFS master and a chunk server, in a network of their own that reaches nothing else."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("master", "chunkserver", "chunks", "shared"):
        (folder / name).mkdir(parents=True)
    user = "WORKING_USER = root\nWORKING_GROUP = root\n"
    files = {
        "master/metadata.mfs": "MFSM NEW",
        "exports": "* / rw,alldirs,admin,maproot=0:0\n",
        "disks": f"{folder}/chunks\n",
        "master.cfg": f"{user}DATA_PATH = {folder}/master\nEXPORTS_FILENAME = {folder}/exports\n",
        "chunkserver.cfg": f"{user}DATA_PATH = {folder}/chunkserver\nHDD_CONF_FILENAME = {folder}/disks\n"
        f"MASTER_HOST = {_MOOSE_ADDRESS}\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    script = (
        f"ip link set lo up && ip address add {_MOOSE_ADDRESS}/32 dev lo && mfsmaster -c master.cfg start && "
        "mfschunkserver -c chunkserver.cfg start && touch ready && sleep infinity"
    )
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "sh", "-c", script]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not (folder / "ready").exists():
                if server.poll() is not None:
                    raise RuntimeError("MooseFS did not start")
                time.sleep(0.1)
            caches = ("mfsattrcacheto", "mfsentrycacheto", "mfsdirentrycacheto", "mfsnegentrycacheto")
            options = ",".join(f"{name}={_CACHE_SECONDS}" for name in caches)
            mount = ["mfsmount", "-H", _MOOSE_ADDRESS, "-o", options, folder / "shared"]
            yield Storage(folder / "shared", mount, ("nsenter", f"--net=/proc/{server.pid}/ns/net"))
        finally:
            server.kill()
