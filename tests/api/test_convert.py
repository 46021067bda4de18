import pytest
from harness import TINY, run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "already quantized"),
        (["--bits", "1"], "--bits"),
        (["--head-bits", "4.5"], "--head-bits"),
        (["--vision-bits", "3.5"], "--vision-bits"),
        (["--bits", "4", "--fit", "12G"], "give one of them"),
        (["--fit", "cpu"], "neither a size"),
        (["-c", "8K"], "only with --fit"),
        (["--devices", "tpu"], "--devices"),
        (["--calibration", "no-such-file.txt"], "no-such-file.txt"),
    ],
)
def test_convert_refuses_by_name_and_leaves_nothing(tmp_path, arguments, cause):
    result = run("convert", TINY, tmp_path / "out", *arguments)
    assert result.returncode != 0 and cause in result.stderr
    assert not list(tmp_path.iterdir())
