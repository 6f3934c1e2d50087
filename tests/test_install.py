"""What `cmake --install` lays down serves a project of its own, wherever it is moved."""

import re
import subprocess

import numpy as np
import onnxruntime
import pytest

import regraft as rg
from support.command import BUILD, EXAMPLES, ROOT


def output_of(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def numbers_in(printed):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", printed)]


def test_the_example_project_builds_and_prints_what_the_manual_shows(tmp_path):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert "logits" in output_of(prefix / "bin" / "regraft", "inspect", EXAMPLES / "shapes.onnx")
    output_of("cmake", "-S", EXAMPLES / "project", "-B", tmp_path / "app", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "app")
    printed = numbers_in(output_of(tmp_path / "app" / "app"))

    session = onnxruntime.InferenceSession(EXAMPLES / "shapes.onnx")

    def star(tint):
        return session.run(None, {"image": np.tile(0.5 * tint[:, None, None], (1, 1, 64, 64)).astype("f")})[0][0, 3]

    tint = np.array([1, 0.5, -1])
    slopes = [(star(tint + step) - star(tint - step)) / 0.004 for step in 0.002 * np.eye(3)]
    np.testing.assert_allclose(printed, [star(tint), star(tint), *slopes], atol=5e-3)

    manual = (ROOT / "docs" / "cpp.md").read_text()
    program, shown = re.search(r"```cpp\n(.*?)```\s*```text\n(.*?)```", manual, re.DOTALL).groups()
    assert program == (EXAMPLES / "project" / "main.cpp").read_text()
    np.testing.assert_allclose(printed, numbers_in(shown), atol=1e-3)


def test_the_library_exports_only_what_the_public_headers_declare():
    declared = set(re.findall(r"\w+", "".join(path.read_text() for path in (ROOT / "include/regraft").glob("*.h"))))
    symbols = output_of("nm", "--dynamic", "--defined-only", "--demangle", BUILD / "lib" / "libregraft.so")
    names = [re.search(r"regraft::[\w:~]+", line) for line in symbols.splitlines()]
    assert len(names) > 100 and all(names)
    assert [name[0] for name in names if not declared.issuperset(re.findall(r"\w+", name[0]))] == []
    assert [name[0] for name in names if re.search(r"::(ir|Impl)::", name[0])] == []


@pytest.mark.parametrize(("wanted", "found"), [("0.1", True), (rg.__version__, True), ("0.99", False), ("1", False)])
def test_the_package_serves_projects_that_ask_for_this_release_or_an_earlier_one(wanted, found, tmp_path):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path / "installed")
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.22)
        project(app LANGUAGES NONE)
        find_package(regraft {wanted} CONFIG PATHS {tmp_path / "installed"} NO_DEFAULT_PATH)
        message(STATUS "found: ${{regraft_VERSION}}.")"""
    )
    printed = output_of("cmake", "-S", tmp_path, "-B", tmp_path / "app", "-GNinja")
    assert f"found: {rg.__version__ if found else ''}." in printed


def test_the_changelog_has_this_release():
    assert f"\n## {rg.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
