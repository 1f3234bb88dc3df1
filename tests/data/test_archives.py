import io
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import lowcast
from lowcast.data import archives
from lowcast.data.archives import files_in, unpacked
from lowcast.data.readers import read_tensors


def contents(path):
    with unpacked(Path(path)) as folder:
        found = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files_in(folder)}
    assert folder.exists() == Path(path).is_dir()
    return found


def zipped(*names):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"data")
    return "a.zip"


def tarred(*names, kind=tarfile.REGTYPE, to=""):
    with tarfile.open("a.tar", "w") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, to, 4 * (kind == tarfile.REGTYPE)
            archive.addfile(info, io.BytesIO(b"data"))
    return "a.tar"


@pytest.mark.parametrize("packing", ["", "zip", "tar", "gztar", "bztar", "xztar"])
def test_files_come_in_natural_order_without_clutter(packing):
    for name in ("b10/1", "b2/10", "b2/9", ".git/HEAD", "__MACOSX/b2/._9", "b2/.DS_Store"):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(name)
    os.link("d/b2/9", "d/same")
    found = contents(shutil.make_archive("a", packing, "d") if packing else "d")
    assert list(found.items()) == [("b2/9", b"b2/9"), ("b2/10", b"b2/10"), ("b10/1", b"b10/1"), ("same", b"b2/9")]


def test_a_link_back_up_is_followed_once():
    Path("d").mkdir()
    Path("d/file").touch()
    Path("d/again").symlink_to(".")
    assert files_in(Path("d")) == [Path("d/file")]


def unmarked_zip(name):
    path = Path(zipped("n" * len(name)))
    path.write_bytes(path.read_bytes().replace(b"n" * len(name), name))
    return path


def test_names_in_a_zip_are_utf8_even_if_it_does_not_say_so():
    assert list(contents(unmarked_zip("输入\\一.npy".encode()))) == ["输入/一.npy"]


def test_names_in_a_code_page_are_refused():
    with pytest.raises(lowcast.InputError, match="are not UTF-8"):
        contents(unmarked_zip("输入.npy".encode("gbk")))


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{here}/escaped", "C:escaped"])
def test_a_member_cannot_leave_the_folder(pack, name, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(lowcast.InputError, match="outside the archive's folder"):
        contents(pack(name.format(here=tmp_path)))
    assert [path.stem for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, "zip"])
def test_a_link_cannot_reach_a_file(kind, tmp_path):
    Path("private").write_text("mine")
    info = zipfile.ZipInfo("x.npy")
    info.external_attr = stat.S_IFLNK << 16
    with pytest.raises(lowcast.InputError, match=r"is a link or a device|outside"):
        contents(zipped(info) if kind == "zip" else tarred("x.npy", kind=kind, to=str(tmp_path / "private")))


def test_a_member_that_comes_twice_is_ambiguous():
    with pytest.raises(lowcast.InputError, match="twice"):
        contents(tarred("x.npy", "./x.npy"))


@pytest.mark.parametrize("length", [600, 1024, 1100])
def test_a_tar_that_was_cut_short_does_not_pass_for_a_smaller_one(length):
    path = Path(tarred("0.npy", "1.npy"))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(lowcast.InputError, match="Cannot unpack"):
        contents(path)


def test_a_header_that_promises_terabytes_is_refused_before_unpacking():
    info = tarfile.TarInfo("x.npy")
    info.size = 2**42
    Path("a.tar").write_bytes(info.tobuf() + bytes(2048))
    with pytest.raises(lowcast.InputError, match="more than 1,073,741,824 bytes"):
        contents("a.tar")


def test_expansion_and_members_are_limited(monkeypatch):
    np.savez_compressed("zeros.npz", x=np.zeros(2**20))
    assert not read_tensors(Path("zeros.npz"))["x"].any()
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 2**20)
    monkeypatch.setattr(archives, "MOST_MEMBERS", 2)
    for read in (contents, read_tensors):
        with pytest.raises(lowcast.InputError, match="unpacks to more than"):
            read(Path("zeros.npz"))
    with pytest.raises(lowcast.InputError, match="more than 2 members"):
        contents(zipped("a", "b", "c"))


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar"])
def test_too_many_members_are_refused_before_any_is_unpacked(packing, monkeypatch):
    Path("d").mkdir()
    for name in ("a", "b" * 200, "c"):  # a long name takes a header of its own in a tar
        Path("d", name).write_text("data")
    path = shutil.make_archive("a", packing, "d")
    members = 3 if packing == "zip" else 4  # a tar also lists the folder
    monkeypatch.setattr(archives, "MOST_MEMBERS", members)
    assert len(contents(path)) == 3
    monkeypatch.setattr(archives, "MOST_MEMBERS", members - 1)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: pytest.fail("A member was unpacked."))
    with pytest.raises(lowcast.InputError, match="members, the limit"):
        contents(path)
