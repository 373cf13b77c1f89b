"""The manifest tells results from users' files after kills, edits, copies and corruption."""

import json
import os
import random
import shutil
import subprocess
import sys
import zlib

import pytest
import torch

from yolov10_runtime.errors import OutputError
from yolov10_runtime.io.files import compute_archive_checksum
from yolov10_runtime.io.manifest import MANIFEST_NAME
from yolov10_runtime.io.output_directory import OutputDirectory

KILLED_WRITER = """
import os, sys
from pathlib import Path
from yolov10_runtime.io.output_directory import OutputDirectory
outputs = OutputDirectory(Path(sys.argv[1]))
with outputs.write_atomically("whole.txt", "input") as path:
    path.write_text("first")
stream = outputs.open_stream("lines.txt", "input")
with outputs.write_atomically("whole.txt", "input") as path, stream as add:
    path.write_text("sec")
    add("1\\n")
    add("2\\n")
    os._exit(0)
"""


def write_result(directory, name, text, source="input"):
    with OutputDirectory(directory).write_atomically(name, source) as path:
        path.write_text(text)


def stream_result(directory, name, text, source="input"):
    with OutputDirectory(directory).open_stream(name, source) as append_text:
        append_text(text)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def killed_directory(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], check=True)
    return tmp_path


def test_a_killed_write_is_repeated_and_its_partial_files_are_removed(killed_directory):
    files = read_files(killed_directory)
    assert (files["whole.txt"], files["lines.txt"], len(files)) == (b"first", b"1\n2\n", 5)
    (killed_directory / ".big.zip.partial").write_text("download")
    write_result(killed_directory, "whole.txt", "second")
    stream_result(killed_directory, "lines.txt", "3\n")
    files = read_files(killed_directory)
    del files[MANIFEST_NAME]
    assert files == {"whole.txt": b"second", "lines.txt": b"3\n", ".big.zip.partial": b"download"}


@pytest.mark.parametrize("text", ["edited", "1\n2\n3\n", "1\n9\n"])
@pytest.mark.parametrize(
    ("name", "write"), [("whole.txt", write_result), ("lines.txt", stream_result)]
)
def test_a_result_edited_after_a_kill_is_kept(name, write, text, killed_directory):
    (killed_directory / name).write_text(text)
    with pytest.raises(OutputError, match=name):
        write(killed_directory, name, "again")
    assert (killed_directory / name).read_text() == text


@pytest.mark.parametrize("write", [write_result, stream_result])
def test_a_hard_linked_backup_is_unchanged_and_usable(write, tmp_path):
    write(tmp_path / "out", "a.txt", "first")
    backup = shutil.copytree(tmp_path / "out", tmp_path / "backup", copy_function=os.link)
    expected = read_files(backup)
    write(tmp_path / "out", "a.txt", "second")
    assert read_files(backup) == expected
    write(backup, "a.txt", "third")
    assert (tmp_path / "out/a.txt").read_text() == "second"


def test_a_failed_write_keeps_the_previous_result(tmp_path):
    write_result(tmp_path, "a.txt", "first")
    with (
        pytest.raises(OSError, match="full"),
        OutputDirectory(tmp_path).write_atomically("a.txt", "input") as path,
    ):
        path.write_text("sec")
        raise OSError("full")
    assert set(read_files(tmp_path)) == {"a.txt", MANIFEST_NAME}
    assert (tmp_path / "a.txt").read_text() == "first"
    write_result(tmp_path, "a.txt", "second")


def test_a_file_that_appears_during_a_write_is_archived(tmp_path):
    with OutputDirectory(tmp_path).write_atomically("a.txt", "input") as path:
        path.write_text("result")
        (tmp_path / "a.txt").write_text("user's")
    assert (tmp_path / "earlier/1/a.txt").read_text() == "user's"


def test_concurrent_writers_of_one_result_both_finish(tmp_path):
    with OutputDirectory(tmp_path).write_atomically("a.txt", "input") as path:
        path.write_text("same")
        write_result(tmp_path, "a.txt", "same")
    assert set(read_files(tmp_path)) == {"a.txt", MANIFEST_NAME}


def test_entries_of_version_0_2(tmp_path):
    write_result(tmp_path, "a.txt", "text")
    key = json.loads((tmp_path / MANIFEST_NAME).read_text().splitlines()[0])[1]
    (tmp_path / "unfinished.txt").write_text("text")
    rows = [["a.txt", key, zlib.crc32(b"text")], ["unfinished.txt", key, None]]
    (tmp_path / MANIFEST_NAME).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert OutputDirectory(tmp_path).get_owner("a.txt", "input") == "this input"
    assert OutputDirectory(tmp_path).get_owner("unfinished.txt", "input") == "the user"


def test_a_corrupt_manifest_never_claims_a_users_file(tmp_path):
    write_result(tmp_path, "a.txt", "result")
    (tmp_path / "a.txt").write_text("edited")
    original, generator = (tmp_path / MANIFEST_NAME).read_bytes(), random.Random(0)
    invalid = [b"{}", b"3", b'[["a"],1,2]', b'["a.txt","k",[[]],null]', b'["a.txt","k",[],"../x"]']
    for index in range(200):
        data = bytearray(original[: generator.randrange(1, len(original) + 1)])
        data[generator.randrange(len(data))] = generator.randrange(256)
        (tmp_path / MANIFEST_NAME).write_bytes(generator.choice(invalid) + b"\n" + data)
        assert OutputDirectory(tmp_path).get_owner("a.txt", "input") == "the user"
        OutputDirectory(tmp_path).record("a.txt", index)  # after a line without its newline
        assert OutputDirectory(tmp_path).get_owner("a.txt", index) == "this input"


def test_the_manifest_is_compacted_by_a_write_and_not_by_a_read(tmp_path):
    outputs = OutputDirectory(tmp_path)
    for index in range(400):
        with outputs.write_atomically(f"{index}.txt", "input") as path:
            path.write_text("text")
        outputs.remove(f"{index - 1}.txt", "input")
    expected = read_files(tmp_path)
    assert (
        OutputDirectory(tmp_path).list_names("input") == ["399.txt"]
        and read_files(tmp_path) == expected
    )
    write_result(tmp_path, "399.txt", "new")
    assert len((tmp_path / MANIFEST_NAME).read_text().splitlines()) == 3


def test_the_archive_checksum_covers_tensors_before_the_last_mebibyte(tmp_path):
    state, checksums = {"first": torch.zeros(4), "large": torch.zeros(2**20)}, set()
    for value in (0, 1, 0):
        state["first"][0] = value
        torch.save(state, tmp_path / "a.pth")
        checksums.add(compute_archive_checksum(tmp_path / "a.pth"))
    assert len(checksums) == 2
