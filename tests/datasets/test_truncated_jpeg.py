"""A JPEG that lacks its last bytes is in the dataset and in the data report."""

from tests.support.common import run_command
from tests.test_pixel_consistency import NOISE, write_dataset


def test_check_data_names_a_truncated_jpeg(tmp_path):
    path = write_dataset(tmp_path / "data", NOISE, "a.jpg")
    path.write_bytes(path.read_bytes()[:-20])
    run_command("check_data", tmp_path / "data", "--work-dir", tmp_path / "report")
    findings = (tmp_path / "report/findings.txt").read_text()
    assert findings.partition("are truncated")[2].splitlines()[1].strip() == str(path)
    assert str(path) not in (tmp_path / "report/left_out.txt").read_text()
