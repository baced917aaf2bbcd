import errno

import pytest

from napari_segjury._utils.atomic_write import atomic_write, check_outputs


def test_failed_write_keeps_the_existing_file_and_no_temporary_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_bytes(b"earlier")

    def write_until_disk_is_full():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(b"hal")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ValueError, match=r"scores\.csv: No space left"):
        write_until_disk_is_full()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_check_outputs_protects_inputs_and_existing_results(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.tif").touch()
    with pytest.raises(ValueError, match="is an input"):
        check_outputs([tmp_path / "sub/../a.tif"], inputs=[tmp_path / "a.tif"], overwrite=True)
    with pytest.raises(ValueError, match="overwrite="):
        check_outputs([tmp_path / "a.tif"], inputs=[], overwrite=False)
    check_outputs([tmp_path / "a.tif"], inputs=[], overwrite=True)


def test_check_outputs_reports_a_locked_file(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    path = tmp_path / "measurements.csv"
    path.touch()
    monkeypatch.setattr(type(path), "open", raise_permission_error)
    with pytest.raises(ValueError, match=r"measurements\.csv: Access is denied.*close it"):
        check_outputs([path], inputs=[], overwrite=True)
