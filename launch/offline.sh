#!/usr/bin/env bash
# Runs a command with loopback as its only network, where the system allows that.
for flags in -n -rn; do
    if unshare "$flags" ip link set lo up 2>/dev/null; then
        exec unshare "$flags" sh -c 'ip link set lo up && exec "$@"' sh "$@"
    fi
done
exec "$@"
