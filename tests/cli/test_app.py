import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from napari_segjury.cli.app import app

LABEL_FLAGS = "--kind --background --cutoff --target"
GROUND_TRUTH_FLAGS = f"{LABEL_FLAGS} --ignore --region-class --fit"
SEGMENTATION_FLAGS = (
    "--method -m --foreground --cleanup --channel --flatten --flatten-radius --smooth --descratch --volume"
)
RELEASED_FLAGS = {
    "demo": "--sample --window --no-window",
    "segment": f"{SEGMENTATION_FLAGS} --set --split --format",
    "compare": f"{GROUND_TRUTH_FLAGS} --index --indices -i --truth --like --pixel-size --spacing --region "
    "--mode --band --tolerance --iou --mask-background --mask-cutoff",
    "fuse": f"{LABEL_FLAGS} --method --mode --agreement --like",
    "study": f"{GROUND_TRUTH_FLAGS} {SEGMENTATION_FLAGS} --no-descratch --other --jury --match --groups "
    "--regions --complete --resolution --good --bad --workers --scheduler",
    "apply": "--format --freeze-on --workers --scheduler",
}


@pytest.mark.parametrize("name", RELEASED_FLAGS)
def test_command_has_its_released_flags(name):
    parameters = get_command(app).commands[name].params
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert flags >= {*RELEASED_FLAGS[name].split(), "--output", "-o", "--overwrite"}


def test_help_of_every_command_imports_no_numpy():
    code = (
        "import sys; from typer.main import get_command; from napari_segjury.cli.app import app\n"
        "for name in get_command(app).commands: app([name, '--help'], standalone_mode=False)\n"
        "sys.exit('numpy' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--task" in process.stdout


def test_misspelled_command_gets_a_suggestion():
    assert "Did you mean 'study'?" in CliRunner().invoke(app, ["stody"]).stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("compare a b --iou 2", "above 0 and at most 1, not 2.0 (--iou)."),
        ("compare a b --pixel-size big", "--pixel-size needs numbers"),
        ("study a b -o out --task instance", "Did you mean 'instances'?"),
        ("study a b -o out --flatten-radius 1", "radius from 2"),
        ("apply a b -o out --workers 0", "at least 1, not 0 (--workers)."),
    ],
)
def test_invalid_option_prints_one_line(arguments, expected_text):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 1
    assert [expected_text in line for line in result.stderr.splitlines()] == [True]
