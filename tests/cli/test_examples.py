"""The demo, and the examples in the manuals of the command and of the C++ library."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from support.command import BUILD, EXAMPLES, ROOT, execute, succeed

STAR, FLOWER = 3, 4


def classify(image):
    """The demo's model and preprocessing, by onnxruntime and Pillow."""
    planes = [plane.convert("F").resize((64, 64), Image.Resampling.BILINEAR) for plane in image.split()]
    batch = (np.stack(planes)[None] / 255 - 0.5) / 0.25
    return onnxruntime.InferenceSession(EXAMPLES / "shapes.onnx").run(None, {"image": batch})[0].argmax()


def assert_fooled(image):
    star = Image.open(EXAMPLES / "star.png")
    assert (classify(star), classify(image)) == (STAR, FLOWER)
    assert np.abs(np.asarray(image, int) - np.asarray(star)).max() <= 4


def test_the_demo_draws_a_picture_that_fools_onnxruntime_too():
    printed = succeed(EXAMPLES / "shapes.onnx", "demo.png", program="regraft_demo").stdout
    assert re.match(r"step 0: star .*: flower .*flipped", printed, re.DOTALL)
    figure = Image.open("demo.png")
    assert_fooled(figure.crop((figure.width - 28 - 256, 54, figure.width - 28, 54 + 256)))


def test_the_demo_fails_if_the_answer_does_not_flip():
    model = onnx.load(EXAMPLES / "shapes.onnx")
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == model.graph.node[-1].input[2])
    bias.raw_data = np.float32([0, 0, 0, 1e4, 0]).tobytes()
    onnx.save(model, "stubborn.onnx")
    shutil.copy(EXAMPLES / "star.png", ".")
    result = execute("stubborn.onnx", "demo.png", program="regraft_demo")
    assert (result.returncode, "did not flip" in result.stderr, Path("demo.png").exists()) == (1, True, False)


def test_the_python_demo(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "demo.py", tmp_path / "fooled.png"], check=True, cwd=ROOT)
    assert_fooled(Image.open("fooled.png"))


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert found
    return found


def assert_reads_as(printed, shown):
    """`...` in the manual stands for any text, and its numbers may differ in the last digits."""
    number = r"-?\d+\.\d+(?:e-?\d+)?"
    pattern = "".join(
        ".*?" if part == "..." else f"({number})" if re.fullmatch(number, part) else re.escape(part)
        for part in re.split(rf"(\.\.\.|{number})", shown)
    )
    match = re.fullmatch(pattern, printed, re.DOTALL)
    assert match, printed
    expected = [float(each) for each in re.findall(number, shown)]
    assert [float(each) for each in match.groups()] == pytest.approx(expected, rel=1e-2, abs=1e-5)


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(ROOT.glob("docs/**/*.md")) if "```console" in page.read_text()],
    ids=lambda page: page.name,
)
def test_the_commands_in_the_manual(page):
    Path("examples").symlink_to(EXAMPLES)
    for session in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ regraft (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):
            assert_reads_as(succeed(*shlex.split(command), stderr=subprocess.STDOUT).stdout, shown)
    if page.name == "command.md":
        assert Image.open("saliency.png").size == (64, 64)


@pytest.mark.parametrize("page", ["command.md", "limits.md"])
def test_the_python_in_the_manuals(page):
    Path("examples").symlink_to(EXAMPLES)
    for script in blocks(page, "python"):
        exec(script, {})


def test_the_cpp_manual_against_an_installed_copy():
    def run(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("cmake", "--install", BUILD, "--prefix", "installed")
    prefix = Path("installed").rename("moved").resolve()
    assert f"=> {prefix}/" in run("ldd", prefix / "bin/regraft")
    assert run(prefix / "bin/regraft", "--version").startswith("regraft ")

    (project,), programs, shown = (blocks("cpp.md", language) for language in ("cmake", "cpp", "text"))
    Path("CMakeLists.txt").write_text(project)
    Path("examples").symlink_to(EXAMPLES)
    for program, printed in zip(programs, shown, strict=True):
        Path("main.cpp").write_text(program)
        run("cmake", "-S", ".", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", "build")
        assert_reads_as(run("build/app"), printed)
