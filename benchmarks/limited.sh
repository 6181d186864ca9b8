#!/bin/sh
# `twinshard bench` on two CPU ranks that stand for two hosts, over a link of RATE that both directions share.
#
#     benchmarks/limited.sh RATE [options of twinshard bench]
#
# The link is the loopback of a network namespace of its own. It needs Linux with user namespaces, and iproute2.
: "${1:?give a rate, such as 3gbit}"
CUDA_VISIBLE_DEVICES='' exec unshare --map-root-user --net sh -ec '
    ip link set lo up
    tc qdisc add dev lo root tbf rate "$1" burst 512kb latency 500ms
    shift
    exec twinshard bench --ranks-per-host 1 "$@"
' sh "$@"
