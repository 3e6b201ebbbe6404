import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from convlab import ConvlabError
from convlab.output import check_output_file, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, modes and pipes")


@pytest.fixture
def existing_file(tmp_path):
    path = tmp_path / "existing.txt"
    path.write_bytes(b"previous")
    return path


def test_failed_write_keeps_previous_content_and_names_the_target(existing_file, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*existing\.txt"):
        write_atomically(existing_file, b"new")
    assert existing_file.read_bytes() == b"previous"
    assert list(existing_file.parent.iterdir()) == [existing_file]


def test_open_reader_sees_complete_previous_content(existing_file):
    with existing_file.open("rb") as reader:
        write_atomically(existing_file, b"new")
        assert (reader.read(), existing_file.read_bytes()) == (b"previous", b"new")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_existing_file_keeps_its_mode(existing_file, mode):
    existing_file.chmod(mode)
    write_atomically(existing_file, b"new")
    assert stat.S_IMODE(existing_file.stat().st_mode) == mode


def test_new_file_gets_the_default_mode(existing_file):
    path = existing_file.with_name("new.txt")
    write_atomically(path, b"new")
    assert path.stat().st_mode == existing_file.stat().st_mode


def test_read_only_file_is_not_replaced(existing_file, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # no mode stops the superuser
    with pytest.raises(ConvlabError, match="permission denied"):
        check_output_file(existing_file)
    with pytest.raises(PermissionError):
        write_atomically(existing_file, b"new")
    assert existing_file.read_bytes() == b"previous"


@pytest.mark.parametrize("target_name", ["existing.txt", "absent.txt"])
def test_symbolic_link_is_followed(existing_file, target_name):
    link = existing_file.with_name("link")
    link.symlink_to(target_name)
    write_atomically(link, b"new")
    assert link.is_symlink() and link.with_name(target_name).read_bytes() == b"new"


def test_named_pipe_is_written_directly(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


def test_standard_output_redirected_to_a_file_is_appended_to(existing_file):
    script = (
        "import pathlib, convlab.output as output;"
        "output.write_atomically(pathlib.Path('/dev/stdout'), b' new'); print(' last', end='')"
    )
    with existing_file.open("ab") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert existing_file.read_bytes() == b"previous new last"


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_input_is_refused_as_output(existing_file, create_link):
    link = existing_file.with_name("link")
    create_link(link, existing_file)
    with pytest.raises(ConvlabError, match="is the input file"):
        check_output_file(link, [existing_file])
