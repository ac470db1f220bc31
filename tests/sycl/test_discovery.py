"""Finding devices, what `auto` does with them, and doing without."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from crosslane.backends import open_backends
from crosslane.backends.sycl import discovery, library
from crosslane.errors import DeviceError


def test_the_command_lists_it_with_its_capabilities(device):
    command = [Path(sys.executable).with_name("crosslane"), "devices", "--json"]
    listed = {each["name"]: each for each in json.loads(subprocess.check_output(command))}
    assert listed["sycl:0"]["usable"]
    assert "fp32" in listed["sycl:0"]["precisions"]
    assert "compute units, sub-groups of" in listed["sycl:0"]["model"]


@pytest.mark.parametrize(
    ("facts", "precisions", "problem"),
    [
        ({"is_cpu": False, "has_fp16": True}, ("fp16", "fp32"), None),
        ({"is_cpu": True}, ("fp32", "fp16"), None),
        ({"is_cpu": False, "has_fp16": False}, ("fp16", "fp32"), "need fp16"),
        ({"is_cpu": False, "has_usm": False}, ("fp16", "fp32"), "no unified shared memory"),
        ({"is_cpu": False, "local_bytes": 16 << 10}, ("fp16", "fp32"), "32 KiB of local memory"),
        ({"is_cpu": True, "local_bytes": 32 << 10}, ("fp32", "fp16"), "64 KiB of local memory"),
    ],
)
def test_what_a_device_offers_follows_its_facts(device, monkeypatch, facts, precisions, problem):
    other = replace(discovery.all_facts()[0], **facts)
    monkeypatch.setattr(discovery, "all_facts", lambda: [other])
    (found,) = discovery.find_sycl()
    assert found.precisions == precisions
    assert problem in found.problem if problem else found.problem is None


@pytest.mark.parametrize("has_gpu", [False, True])
def test_auto_says_when_it_may_have_left_a_gpu_out(device, monkeypatch, tmp_path, caplog, has_gpu):
    monkeypatch.setattr("crosslane.backends.find_gpus", list)
    monkeypatch.setattr(discovery, "_RENDER_NODES", tmp_path)
    if has_gpu:
        (tmp_path / "renderD128").touch()
    assert [backend.device for backend in open_backends()] == ["cpu"]
    assert ("--device sycl" in caplog.text) == has_gpu


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_cpu_that_stands_in_for_a_gpu_is_mentioned(
    device, monkeypatch, tmp_path, caplog, has_gpu
):
    cpu = replace(discovery.all_facts()[0], is_cpu=True, local_bytes=64 << 10)
    monkeypatch.setattr(discovery, "all_facts", lambda: [cpu])
    monkeypatch.setattr(discovery, "_RENDER_NODES", tmp_path)
    if has_gpu:
        (tmp_path / "renderD128").touch()
    open_backends("sycl")
    assert ("Level Zero" in caplog.text) == has_gpu


def test_a_selector_that_hides_every_device_is_named(monkeypatch):
    monkeypatch.setattr(discovery, "all_facts", list)
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu")
    with pytest.raises(DeviceError, match="unset ONEAPI_DEVICE_SELECTOR, which is 'level_zero"):
        open_backends("sycl")


def test_auto_does_not_load_it():
    code = (
        "from crosslane.backends import open_backends; open_backends();"
        "assert 'libsycl' not in open('/proc/self/maps').read()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(DeviceError, match="there is no sycl:99; this machine has sycl:0"):
        open_backends("sycl:99")


@pytest.mark.parametrize(("content", "cause"), [(None, "not installed"), ("cut", "does not load")])
def test_without_the_library_it_says_how_to_get_it(monkeypatch, tmp_path, content, cause):
    monkeypatch.setattr(library, "PATH", tmp_path / "library.so")
    monkeypatch.setattr(library, "load", library.Library)
    monkeypatch.setattr(discovery, "all_facts", discovery.all_facts.__wrapped__)
    if content:
        library.PATH.write_text(content)
    with pytest.raises(DeviceError, match=f"sycl:0 is unusable: .*{cause}.*make sycl"):
        open_backends("sycl")
