"""Tables with names, units, comments and words, in `run` and `train`."""

import unicodedata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from support import assert_close
from support.command import arrays_from, complaint, echo_model, fed, save_model, succeed

X = np.array([[1.5, -2, 3.25], [4, 0.5, 6], [-1, 2.5, 0.75], [2, 1, -3.5]])
W = np.array([[0.3, -0.2, 0.1], [0.5, 0.4, -0.6], [-0.1, 0.2, 0.7]], np.float32)
CLASSES = [2, 0, 1, 0]
TRAIN = ["train", "model.onnx", "--data", "t.csv", "--loss", "cross-entropy", "--no-progress", "-o", "out.onnx"]


def write(heading, row, words=("ant", "bee", "cow"), encoding="utf-8"):
    """`row` is a pattern over a, b, c, the label and the row's number."""
    rows = [row.format(a=a, b=b, c=c, label=words[CLASSES[i]], i=i) for i, (a, b, c) in enumerate(X)]
    Path("t.csv").write_text("\n".join([*heading, *rows, ""]), encoding)
    save_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 3]}, ["y"], {"w": W})


def assert_trains_on_the_examples(*options):
    logits = X @ W
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(4), CLASSES])
    assert float(succeed(*TRAIN, *options).stdout.split()[3].rstrip(",")) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-16", ["一", "丁", "😀"]),
        ("utf-32", ["一", "丁", "😀"]),
        ("utf-8-sig", ["α", "β", "γ"]),  # noqa: RUF001
        ("cp1252", ["pâte", "pète", "pôte"]),
    ],
)
def test_words_stay_apart_in_any_encoding(encoding, words):
    write(["label,a,b,c"], "{label},{a},{b},{c}", words, encoding)
    assert_trains_on_the_examples()


def test_an_accent_is_one_letter_however_it_is_stored():
    write([], "{a},{b},{c},{label}", ["café", "tea", "water"])
    Path("t.csv").write_text(Path("t.csv").read_text().replace("é", unicodedata.normalize("NFD", "é"), 1))
    assert_trains_on_the_examples()


@pytest.mark.parametrize(
    ("heading", "row", "options"),
    [
        (["0,1,2,label"], "{a},{b},{c},{label}", []),
        (["0,1,2,species"], "{a},{b},{c},{label}", []),
        (["class,400,410,420"], "{label},{a},{b},{c}", []),
        ([",0,1,2,0"], "{i},{a},{b},{c},{label}", []),
        (["kind,a,b,c", "-,cm,cm,kg"], "{label},{a},{b},{c}", ["--labels", "kind"]),
        (["target,a,b,c", "name,cm,m/s,kg"], "{label},{a},{b},{c}", []),
        (["what,size,,", "kind,a,b,c"], "{label},{a},{b},{c}", ["--labels", "kind"]),
        (["Exported,today", "Rows,4", "", "a,b,c,kind"], "{a},{b},{c},{label}", []),
        (["# seed 7, run 2", "# kind,a,b,c"], "{label},{a},{b},{c}", ["--labels", "kind"]),
        (["#,a,b,c,kind"], "#{i},{a},{b},{c},{label}", ["--drop", "#"]),
        ([], "# {i},{a},{b},{c},{label}", ["--drop", "1"]),
        ([], "#{label},{a},{b},{c}", []),
        (["x,y,z,kind"], "{a},{b},{c},{label}", []),
        (["label,x,y,z"], "{label},{a},{b},{c}", []),
        (["x2,label,x0,x1"], "{c},{label},{a},{b}", []),
        (["c,id,a,kind,b"], "{c},{i},{a},{label},{b}", ["--columns", "a,b,c", "--labels", "kind"]),
        (["a,b,c,tags,label"], "{a},{b},{c},wet; cold|1,{label}", ["--drop", "tags"]),
        (["a,b,c,tags,label"], '{a},{b},{c},"two\n1,2,3,""lines"",4",{label}', ["--drop", "tags"]),
        (["a,b,c,tags,label"], '{a},{b},{c},5" disk,{label}', ["--drop", "tags"]),
    ],
)
def test_every_example_and_no_heading_is_trained_on(heading, row, options):
    write(heading, row)
    assert_trains_on_the_examples(*options)


@pytest.mark.parametrize("heading", ["0,1,2,3", "0,1,2,outcome"])
def test_numbered_columns_above_numbered_classes(heading):
    write([heading], "{a},{b},{c},{label}", "012")
    assert_trains_on_the_examples()


@pytest.mark.parametrize(
    ("heading", "words"),
    [
        ("label,a,b,target", "choose with --labels"),
        ("400,410,420,species", "--header"),
    ],
)
def test_what_training_cannot_tell_is_refused(heading, words):
    write([heading], "{a},{b},{c},{label}")
    assert words in complaint(*TRAIN)


@pytest.mark.parametrize(
    ("row", "words"),
    [("#N/A,#N/A,#N/A,dog", "line 2, column 1"), ("NA,NA,NA,dog", "line 2, column 1"), ("1,2,3,", "line 2, column 4")],
)
def test_a_first_example_with_gaps_is_no_heading(row, words):
    write(["a,b,c,label", row], "{a},{b},{c},{label}")
    assert words in complaint(*TRAIN)


def test_classes_that_look_alike_are_named():
    write([], "{a},{b},{c},{label}", ["Cat.", "cat", "dog"])
    assert "'Cat.' and 'cat' are spelt differently" in succeed(*TRAIN).stderr


@pytest.mark.parametrize("first", [[0, 1], [0, 1, 2]])
def test_a_first_row_that_counts_above_integers_is_ambiguous(first):
    rows = [first, [7] * len(first), [5] * len(first)]
    np.savetxt("t.csv", rows, "%d", ",")
    shape = ["n", len(first)]
    message = complaint("run", echo_model(shape), "-i", "t.csv")
    assert "line 1" in message and "--header" in message and "--no-header" in message
    assert fed("t.csv", shape, options=["--header"]).tolist() == rows[1:]
    assert fed("t.csv", shape, options=["--no-header"]).tolist() == rows


def test_comments_are_skipped_but_a_row_never_vanishes():
    Path("t.csv").write_text("# made by hand\n1,2\n# more, later\n#\n3,4\n")
    assert fed("t.csv", ["n", 2]).tolist() == [[1, 2], [3, 4]]
    Path("t.csv").write_text("1,2\n#5,6\n3,4\n")
    assert "line 2, column 1" in complaint("run", echo_model(["n", 2]), "-i", "t.csv")


def test_run_feeds_inputs_from_the_columns_of_their_names():
    save_model([make_node("Concat", ["age", "size"], ["y"], axis=1)], {"age": ["n", 1], "size": ["n", 2]}, ["y"])
    Path("t.csv").write_text("size_1,who,Age,size_0\n3,ann,1,2\n6,bob,4,5\n")
    for files in (["-i", "t.csv"], ["-i", "age=t.csv", "-i", "size=t.csv"]):
        assert arrays_from("run", "model.onnx", *files)["y"].tolist() == [[1, 2, 3], [4, 5, 6]]
    Path("t.csv").write_text("1,2,3\n")
    assert "NAME=FILE" in complaint("run", "model.onnx", "-i", "t.csv", status=2)


def test_a_trained_model_knows_its_columns():
    write(["width,height,depth,kind"], "{a},{b},{c},{label}")
    succeed(*TRAIN, "--lr", "0")
    onnx.checker.check_model("out.onnx", full_check=True)
    write(["Depth,kind,width,height"], "{c},{label},{a},{b}")
    Path("out.onnx").replace("model.onnx")
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X.astype(np.float32)})
    assert_close(arrays_from("run", "model.onnx", "-i", "t.csv")["y"], expected)
    assert_trains_on_the_examples()
    Path("t.csv").write_text("width,height,age\n1,2,3\n")
    assert "there is no 'depth'" in complaint("run", "model.onnx", "-i", "t.csv")


def test_run_says_which_order_it_takes_and_takes_another():
    model = echo_model(["n", 3])
    Path("t.csv").write_text("depth,height,width\n3,2,1\n")
    assert "'depth', 'height', 'width'; --columns" in succeed("run", model, "-i", "t.csv").stderr
    assert fed("t.csv", ["n", 3], options=["--columns", "width,height,depth"]).tolist() == [[1, 2, 3]]
    Path("t.csv").write_text("f2,f0,f1\n3,1,2\n")
    assert "out of order" in complaint("run", model, "-i", "t.csv")
    assert fed("t.csv", ["n", 3], options=["--columns", "2-3,1"]).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("1,2\n3,4\n".encode("utf-16-le"), "byte-order mark"),
        (b'1,2\n3,"4\n5,6\n', "line 2: a quote is never closed"),
        (b'a,"b\r\nin cm"\r\n1,2\r\n3,x\r\n', "line 4, column 2"),
        (b"n/a,2\n3,4\n", "'n/a' above numbers"),
        (b"a,b,c\n1,2,\n3,4,\n", "line 2, column 3"),
    ],
)
def test_a_fault_is_named_with_its_line(contents, words):
    Path("t.csv").write_bytes(contents)
    assert words in complaint("run", echo_model(["n", 2]), "-i", "t.csv")
