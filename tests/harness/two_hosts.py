"""Two hosts on one machine: network namespaces with their own names, joined by one link and nothing else."""

import contextlib
import os
import signal
import subprocess

from harness.launch import PROGRAM, ROOT, Process
from harness.requirements import require_program, unavailable

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}

# Stands in for ssh, and like it passes on no environment.
REMOTE_SHELL = """#!/bin/sh
shift
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$HOME" setsid {enter} sh -c "$*"
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class TwoHosts:
    def __init__(self, folder):
        self._spaces = {host: f"upcast-{os.getpid()}-{host}" for host in ADDRESSES}
        self._hostfile = folder / "hosts"
        self._shell = folder / "remote-shell"
        self._name_host = folder / "name-host"

    def __enter__(self):
        require_program("ip")
        try:
            for space in self._spaces.values():
                ip("netns", "add", space)
        except subprocess.CalledProcessError as error:
            unavailable(f"network namespaces cannot be made: {error.stderr.strip()}")
        alpha, beta = self._spaces.values()
        ip("-n", alpha, "link", "add", "name", "wire", "type", "veth", "peer", "name", "wire", "netns", beta)
        for host, space in self._spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[host]}/24", "dev", "wire")
            ip("-n", space, "link", "set", "dev", "lo", "up")
        self.set_link("up")

        self._hostfile.write_text("".join(f"{address} slots=2\n" for address in ADDRESSES.values()))
        self._name_host.write_text('#!/bin/sh\nhostname "$1" && shift && exec "$@"\n')
        self._shell.write_text(REMOTE_SHELL.format(enter=" ".join(self._enter("beta"))))
        for script in (self._name_host, self._shell):
            script.chmod(0o755)
        return self

    def __exit__(self, *_):
        for host, space in self._spaces.items():
            for pid in self.pids(host):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            ip("netns", "delete", space)

    def _enter(self, host):
        return ["ip", "netns", "exec", self._spaces[host], "unshare", "--uts", str(self._name_host), host]

    def set_link(self, state):
        for space in self._spaces.values():
            ip("-n", space, "link", "set", "dev", "wire", state)

    def pids(self, host):
        return [int(pid) for pid in ip("netns", "pids", self._spaces[host]).split()]

    def launch(self, *words, env=None):
        """Starts launch/cluster on alpha, with two ranks on each host."""
        command = [ROOT / "launch" / "cluster", *words, "--hostfile", self._hostfile]
        settings = {
            "UPCAST_PROGRAM": PROGRAM,
            "OMPI_MCA_plm_rsh_agent": self._shell,
            "PRTE_MCA_plm_ssh_agent": self._shell,
        }
        return Process([*self._enter("alpha"), *command], settings | (env or {}))
