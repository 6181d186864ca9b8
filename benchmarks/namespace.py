"""Gives a script a network of its own, which it may configure without being root."""

import os
import sys


def enter_network_namespace():
    """Run this script again in new user and network namespaces, on CPUs. It returns only in that second run."""
    if "TWINSHARD_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"TWINSHARD_NAMESPACE": "1", "CUDA_VISIBLE_DEVICES": ""})
