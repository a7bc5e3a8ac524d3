"""Makes the ranks of one machine talk as those of several hosts do."""

import os
import re
import shutil
import sys

import click

_INSIDE = "SAMESTEP_BENCHMARK_LINK"
# Both directions share the loopback device, and so the rate.
_SHAPE = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 200ms'


def use(link: str) -> None:
    """With a rate, this process starts again in a network namespace whose only link has it."""
    os.environ["SAMESTEP_SHARED_MEMORY"] = "0"
    if link == "gloo" or os.environ.get(_INSIDE) == link:
        return
    if not re.fullmatch(r"\d+[mg]bit", link):
        raise click.UsageError(f"`--link` is {link!r}. Pass gloo, or a rate such as 1gbit.")
    if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name)]:
        raise click.UsageError(f"A rate needs Linux's {missing[0]}, from util-linux or iproute2.")
    os.environ.update({_INSIDE: link, "GLOO_SOCKET_IFNAME": "lo"})
    again = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
    shell = ["sh", "-c", f'{_SHAPE} && exec "$@"', link, *again]
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", *shell])
