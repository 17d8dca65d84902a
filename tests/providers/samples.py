"""Launches and settings for the providers' tests."""

import sys
from pathlib import Path

import psutil

from instance_manager.common.credentials import Credentials
from instance_manager.providers.base import Launch

TOKEN = "a-token-that-must-stay-secret"
EC2 = {"region": "us-east-1", "image": "ami-12345678", "instance_type": "p5.48xlarge"}


def launch_of(name, address="server.invalid:7171", **changes):
    fields = {
        "instance_id": name,
        "pool": "burst",
        "gpus": "H100:2",
        "cpu_milli": 0,
        "memory_bytes": 0,
        "credentials": Credentials((address,), TOKEN).to_yaml(),
        "agent_flags": ("--name", name),
    }
    return Launch(**fields | changes)


def fake_cloud(folder):
    folder.mkdir(exist_ok=True)
    program = [sys.executable, "-IS", str(Path(__file__).with_name("fake_cloud.py"))]
    programs = {action: [*program, action] for action in ("launch", "list", "terminate")}
    return {**programs, "options": {"folder": str(folder)}}


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
