"""Mounts whose type is only "fuse"."""

import pytest

from aiotfrec._storage.local.mounts import object_store_devices

AS_ROOT = "rw,user_id=0,group_id=0,default_permissions,allow_other"


def kinds(tmp_path, entry):
    (tmp_path / "table").write_text(f"30 21 0:41 / /data rw,nosuid - {entry}\n")
    return list(object_store_devices(str(tmp_path / "table")).values())


@pytest.mark.parametrize("bucket", ["my-gcsfuse.data", "_"])
def test_gcsfuse_as_kubernetes_mounts_it(tmp_path, bucket):
    (gcsfuse,) = kinds(tmp_path, "fuse.gcsfuse data rw")
    assert kinds(tmp_path, f"fuse {bucket} {AS_ROOT}") == [gcsfuse]
    assert kinds(tmp_path, f"fuse mountpoint-s3 {AS_ROOT}") not in ([], [gcsfuse])


@pytest.mark.parametrize(
    "entry",
    [
        f"fuse /dev/fuse {AS_ROOT}",
        f"fuse cvmfs2 {AS_ROOT}",
        f"fuse.sshfs data {AS_ROOT}",
        "fuse data rw,user_id=7",
    ],
)
def test_other_mounts_are_not_taken_for_it(tmp_path, entry):
    assert kinds(tmp_path, entry) == []
