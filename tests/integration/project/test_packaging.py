import re
import subprocess
import sys
import zipfile

from support import ROOT


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    source = ROOT / "src"
    files = [file for file in (source / "tersely").rglob("*.*") if file.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        assert {file.relative_to(source).as_posix() for file in files} <= set(archive.namelist())


def test_the_table_of_faults_names_only_tests_that_exist():
    named = re.findall(r"`(test_\w+)`", (ROOT / "tests/README.md").read_text())
    code = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert len(named) >= 30
    assert [name for name in named if f"def {name}(" not in code] == []
