#!/bin/sh
# Lets several NCCL ranks share the first GPU. NCCL refuses two ranks of one node on one card, so each rank poses as a
# node of its own, and they talk over loopback. That checks results, and says nothing about speed.
#
#   torchrun --master_addr 127.0.0.1 --nproc_per_node 8 --no-python benchmarks/as_a_node.sh \
#       train_gpt.py --memory_cap_gb 7.5
export NCCL_HOSTID="node$RANK" LOCAL_RANK=0 LOCAL_WORLD_SIZE=1
export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
export NCCL_BUFFSIZE=33554432 # the ranks take turns on the card, and a large buffer needs fewer turns
exec "${PYTHON_EXEC:-python}" "$@"
