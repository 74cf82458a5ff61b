import email
import shutil
import zipfile

from tests.support import ROOT, python


def test_the_wheel_is_whole_and_accepts_any_recent_torch(tmp_path):
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "olympus_obs", tmp_path / "olympus_obs")
    python("-m", "build", "--wheel", "--no-isolation", cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        names = set(wheel.namelist())
        metadata = email.message_from_bytes(wheel.read(next(n for n in names if "METADATA" in n)))
    sources = (p for p in (ROOT / "olympus_obs").rglob("*.*") if "__pycache__" not in p.parts)
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= names
    assert "torch>=2.6" in metadata.get_all("Requires-Dist")
