"""No file in a run's directory is overwritten, deleted or resumed from because of its name."""

import errno
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mmdet_yolov10 import train
from mmdet_yolov10.engine import file_lock
from mmdet_yolov10.engine.run_directory import (
    find_config_file,
    find_last_checkpoint,
    iter_free_directories,
    lock_run_directory,
)
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import (
    assert_same_weights,
    build_quick_flags,
    read_log,
    run_python,
    write_child_config,
)
from yolov10_runtime.errors import ConfigError, TrainingError
from yolov10_runtime.io.manifest import MANIFEST_NAME, Manifest
from yolov10_runtime.io.output_directory import OutputDirectory

NARROW_MODEL = """
model = dict(
    backbone=dict(widen_factor=0.03, num_psa_blocks=0),
    bbox_head=dict(box_channels=8, cls_channels=8),
)
train_cfg = dict(val_interval=1)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
"""


def write_config(directory):
    directory.mkdir(exist_ok=True)
    return write_child_config(directory, "yolov10_n_coco", NARROW_MODEL, "my")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def resume_run(directory, epochs=3):
    return train(directory / "my.py", work_dir=directory, resume=True, epochs=epochs)


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    return train(write_config(directory), **build_quick_flags(shapes, directory)).work_dir


@pytest.fixture
def run_directory(finished_run, tmp_path):
    """A copy of a run of two epochs, whose config my.py was dumped to my_run.py."""
    return shutil.copytree(finished_run, tmp_path / "exp")


def test_a_new_run_preserves_user_files_with_conflicting_names(finished_run, shapes, tmp_path):
    config = write_config(tmp_path)
    (tmp_path / "my_run.py").write_text("print('a launch script')")
    edited = (finished_run / "my_run.py").read_text().replace("max_epochs=2", "max_epochs=9")
    (tmp_path / "my_run2.py").write_text(edited)
    for name in (".big.zip.partial", f".{'0' * 32}.partial", ".1-abc.partial.pth.txt"):
        (tmp_path / name).write_text("download")
    expected = read_files(tmp_path)
    assert train(config, **build_quick_flags(shapes, tmp_path, epochs=1)).work_dir == tmp_path
    assert resume_run(tmp_path, epochs=2).last == tmp_path / "epoch_2.pth"
    assert f"own config, {tmp_path / 'my_run3.py'}" in read_log(tmp_path)
    assert read_files(tmp_path).items() >= expected.items()


@pytest.mark.parametrize("name", ["last_checkpoint", "epoch_0.pth", "history.csv"])
def test_a_new_run_avoids_a_directory_with_a_users_file(name, tmp_path):
    (tmp_path / name).write_text("notes")
    (tmp_path / "run2").write_text("a file")
    assert next(iter_free_directories(tmp_path, None)) == tmp_path / "run3"


def test_resuming_keeps_and_ignores_checkpoints_that_the_run_did_not_write(run_directory):
    for name in ("epoch_0.pth", "epoch_1.pth", "epoch_99.pth"):
        shutil.copy(run_directory / "epoch_2.pth", run_directory / name)
    (run_directory / "iter_500.pth").write_text("not a checkpoint")
    assert resume_run(run_directory).last.name == "epoch_3.pth"
    names = {path.stem for path in run_directory.glob("*.pth")}
    assert names == {"best", "epoch_0", "epoch_1", "epoch_3", "epoch_99", "iter_500"}


def test_resuming_archives_user_files_with_conflicting_names(run_directory):
    names = ["best.pth", "epoch_3.pth", "last_checkpoint", "best_report.json"]
    for name in names:
        (run_directory / name).write_text(name)
    assert read_checkpoint(resume_run(run_directory).best).meta["best"]
    archived = {path.name: path.read_text() for path in run_directory.glob("earlier/*/*")}
    assert archived == {name: name for name in names}


def test_an_edited_checkpoint_and_config_are_used_and_kept(run_directory):
    checkpoint = read_checkpoint(run_directory / "epoch_2.pth")
    checkpoint.meta["note"] = "edited"
    save_checkpoint(checkpoint.content, checkpoint.source)
    dumped = run_directory / "my_run.py"
    dumped.write_text(text := dumped.read_text() + "train_cfg['max_epochs'] = 3  # longer\n")
    assert resume_run(run_directory, epochs=None).last.name == "epoch_3.pth"
    assert resume_run(run_directory, epochs=4).last.name == "epoch_4.pth"
    assert read_checkpoint(checkpoint.source).meta["note"] == "edited"
    assert dumped.read_text() == text and len(list(run_directory.glob("*.py"))) == 3


@pytest.mark.parametrize(
    ("suffix", "encoding"), [("(", "utf-8"), ("", "utf-8-sig"), ("", "utf-16")]
)
def test_an_unparsable_dumped_config_raises_with_its_path(suffix, encoding, run_directory):
    dumped = run_directory / "my_run.py"
    dumped.write_text(dumped.read_text() + suffix, encoding)
    with pytest.raises(ConfigError, match=r"my_run\.py .* not valid Python in UTF-8"):
        resume_run(run_directory)


def test_resuming_does_not_change_a_hard_linked_backup(run_directory, tmp_path):
    backup = shutil.copytree(run_directory, tmp_path / "backup", copy_function=os.link)
    expected = read_files(backup)
    resume_run(run_directory)
    assert read_files(backup) == expected
    assert find_last_checkpoint(backup) == backup / "epoch_2.pth"


@pytest.mark.parametrize("has_pointer", [True, False])
def test_a_run_without_a_manifest_resumes_and_preserves_its_files(has_pointer, run_directory):
    (run_directory / MANIFEST_NAME).unlink()
    (run_directory / "my.py").rename(run_directory.parent / "my.py")
    text = (run_directory / "my_run.py").read_text()
    (run_directory / "my.py").write_text(text)
    (run_directory / "my_run.py").write_text(text.replace("lr=0.01", "lr=0.5"))  # an edited copy
    shutil.copy(run_directory / "epoch_2.pth", run_directory / "epoch_9.pth")
    if not has_pointer:
        (run_directory / "last_checkpoint").unlink()
    expected = {name: data for name, data in read_files(run_directory).items() if ".p" in name}
    assert find_config_file(run_directory, "my.py") == run_directory / "my.py"
    assert resume_run(run_directory).last == run_directory / "epoch_3.pth"
    for name, data in expected.items():
        assert data in [path.read_bytes() for path in run_directory.rglob(name)]
    assert not list(run_directory.glob("earlier/*/last_checkpoint"))


@pytest.mark.parametrize(
    "text", ["/gone/weights.pth\r\n", "\ufeffweights.pth", "C:\\runs\\exp\\weights.pth \n"]
)
def test_the_pointer_follows_a_moved_directory(text, tmp_path):
    (tmp_path / "weights.pth").touch()
    (tmp_path / "last_checkpoint").write_bytes(text.encode())
    assert find_last_checkpoint(tmp_path) == tmp_path / "weights.pth"


@pytest.mark.parametrize("data", [b"", b"\xff\xfe\x00\x00", b"x" * 5000, b".."])
def test_an_invalid_pointer_yields_no_checkpoint(data, tmp_path):
    (tmp_path / "last_checkpoint").write_bytes(data)
    assert find_last_checkpoint(tmp_path) is None


def test_a_kill_around_any_manifest_write_leaves_a_resumable_run(shapes, tmp_path, monkeypatch):
    directory, snapshots, append = tmp_path / "run", [], Manifest.append

    def take_snapshot():
        ignored = shutil.ignore_patterns("20*")  # logs
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots)), ignore=ignored))

    def append_between_snapshots(*args):
        take_snapshot()
        append(*args)
        take_snapshot()

    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "append", append_between_snapshots)
        expected = train(write_config(directory), **build_quick_flags(shapes, directory))
    by_state = {}
    for snapshot in snapshots:
        had_partial = any(snapshot.glob(".*.partial*"))
        with lock_run_directory(
            snapshot, last := find_last_checkpoint(snapshot)
        ) as locked_directory:
            assert locked_directory == snapshot and not any(snapshot.glob(".*.partial*"))
        names = {name for name in read_files(snapshot) if name[0] != "." and name != "my.py"}
        assert all(
            OutputDirectory(snapshot).get_owner(name, None) == "another input" for name in names
        )
        if had_partial and "my_run.py" in names:
            by_state[last and last.name] = snapshot
    assert set(by_state) == {None, "epoch_1.pth", "epoch_2.pth"}
    for snapshot in by_state.values():
        resume_run(snapshot, epochs=None)
        assert_same_weights(snapshot / "epoch_2.pth", expected.last)
        assert not (snapshot / "earlier").exists()


def test_another_process_cannot_acquire_the_lock(tmp_path):
    code = "import runpy; lock = runpy.run_path({!r})['try_lock']; print(lock(open({!r}, 'a')))"
    code = code.format(file_lock.__file__, str(tmp_path / "lock"))
    with (tmp_path / "lock").open("a") as file:
        assert file_lock.try_lock(file) and run_python(code).stdout == "False\n"
    assert run_python(code).stdout == "True\n"


def test_locking_on_windows_selects_a_free_directory(run_directory, monkeypatch):
    locked_inodes = set()

    def lock_range(descriptor, mode, byte_count):  # the contract of the C runtime's _locking
        assert (mode, byte_count, os.lseek(descriptor, 0, os.SEEK_CUR)) == (2, 1, 0)
        if (inode := os.fstat(descriptor).st_ino) in locked_inodes:
            raise OSError(errno.EACCES, "Permission denied")
        locked_inodes.add(inode)

    monkeypatch.setattr(file_lock, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(LK_NBLCK=2, locking=lock_range))
    last = str(run_directory / "epoch_2.pth")
    with (
        lock_run_directory(run_directory, last),
        lock_run_directory(run_directory, None) as second,
        lock_run_directory(run_directory, None) as third,
    ):
        assert (Path(second).name, Path(third).name) == ("run2", "run3")
        with pytest.raises(TrainingError, match="still training"):
            lock_run_directory(run_directory, last).__enter__()
