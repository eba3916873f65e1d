#!/bin/sh
# Runs a command with a network, mounts and processes of its own, and with the test cluster's DNS.
# Whatever the command starts ends with it.
set -eu
PATH=$PATH:/usr/sbin:/sbin
exec unshare --map-root-user --net --mount --pid --fork --mount-proc --kill-child sh -euc '
    ip link set lo up
    mount --bind "$0" /etc/resolv.conf
    "$@"' "$(dirname "$0")/resolv.conf" "$@"
