import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    source = ROOT / "src"
    files = [file for file in (source / "tersely").rglob("*.*") if file.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        assert {file.relative_to(source).as_posix() for file in files} <= set(archive.namelist())
