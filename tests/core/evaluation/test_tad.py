import io
import os
import random

import msgspec
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tad import write_benchmark, write_jsonl

from dopplerlens.core.evaluation.tad import (
    SUBSETS,
    TadItem,
    lock_output_directory,
    parse_response,
    predict_tad,
    read_items,
    read_predictions,
    read_segments,
    score_tad,
)
from dopplerlens.core.questions.records import PromptResponse
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import ignore_progress


@pytest.fixture
def benchmark(project, tmp_path):
    return write_benchmark(project, tmp_path)


class TurnLeftModel:
    def __init__(self):
        self.recorded_requests = []

    def generate_video_response(self, camera_records, text):
        self.recorded_requests.append((len(camera_records), text))
        return PromptResponse(text, "B. Turn left" if "A. Stopped" in text else " turn LEFT. ")


def test_questions_are_asked_once_and_missing_answers_are_wrong(project, benchmark, tmp_path):
    model = TurnLeftModel()
    output_directory = tmp_path / "out"
    lock_output_directory(output_directory, "turner")
    for _ in range(2):
        assert predict_tad(project.dataset, benchmark, lambda: model, output_directory, ignore_progress) == {
            "exact_answer_action": 1
        }
    assert [count for count, _ in model.recorded_requests] == [3] * 4
    scores = {
        (score.subset, score.about): (score.answered, score.accuracy, score.commonest_answer)
        for score in score_tad(benchmark, output_directory)
    }
    assert scores["exact_answer_action", "all"] == pytest.approx((2, 1 / 3, 2 / 3))
    assert scores["exact_answer_action", "ego"][1] == scores["mc_action", "all"][1] == 1
    with pytest.raises(UserError, match="another model"):
        lock_output_directory(output_directory, "other")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("B", "B"),
        (" B\n", "B"),
        ("The answer is (B).", "B"),
        ("B: turning left", "B"),
        ("<think>A or not?</think><answer> B </answer>", "B"),
        ("A car turns, so B.", "A"),  # the benchmark reads the article as an option
        ("I think B.", "N/A"),  # only the first delimited capital counts
        ("The answer is B", "N/A"),
        ("**B**", "N/A"),
        ("B, turning left", "N/A"),
        ("b", "N/A"),
        ("C.", "N/A"),
        ("", "N/A"),
    ],
)
def test_an_option_is_parsed_as_strictly_as_by_the_benchmark(response, expected):
    assert parse_response(response, TadItem(0, "", "", "", "B", ["A. Stopped", "B. Turn left"])) == expected


def test_a_free_answer_is_taken_from_its_tags():
    assert parse_response("So <answer>\nStopped </answer>", TadItem(0, "", "", "", "Stopped")) == "Stopped"


def encode_arrow_stream(rows):
    table = pyarrow.Table.from_pylist(msgspec.to_builtins(rows))
    with pyarrow.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def test_the_arrow_cache_of_the_datasets_library_is_read(benchmark, tmp_path):
    cache = tmp_path / "vbdai___tad"
    rows_by_subset = {subset: read_items(benchmark, subset) for subset in SUBSETS}
    rows_by_subset["keysegments"] = [msgspec.json.decode((benchmark / "keysegments/train.jsonl").read_text())]
    for subset, rows in rows_by_subset.items():
        for revision, modified_s, revision_rows in (("0a1b", 2, rows), ("9f8e", 1, rows[:1])):
            (directory := cache / subset / "0.0.0" / revision).mkdir(parents=True)
            (directory / "tad-train.arrow").write_bytes(encode_arrow_stream(revision_rows))
            os.utime(directory / "tad-train.arrow", (modified_s, modified_s))
            (directory / "cache-5c6d.arrow").write_bytes(encode_arrow_stream([{"indices": 0}]))
    assert read_segments(cache) == read_segments(benchmark)
    assert all(read_items(cache, subset) == rows_by_subset[subset] for subset in SUBSETS)


def test_a_damaged_arrow_file_is_read_or_the_error_names_it(tmp_path):
    content = encode_arrow_stream([TadItem(index, "s", "t", "q", "B", ["A. x", "B. y"]) for index in (0, 1)])
    rng = random.Random(0)
    error_count = 0
    for _ in range(200):
        offset = rng.randrange(len(content))
        suffix = rng.choice([b"", rng.randbytes(1) + content[offset + 1 :]])
        (tmp_path / "mc_action.arrow").write_bytes(content[:offset] + suffix)
        try:
            assert len(read_items(tmp_path, "mc_action")) <= 2
        except UserError as error:
            assert "mc_action" in str(error)
            error_count += 1
    assert error_count > 100


def test_a_missing_subset_or_a_repeated_answer_is_refused(benchmark, tmp_path):
    write_jsonl(tmp_path / "out/mc_action.jsonl", [{"idx": 0, "pred": "B"}, {"idx": "0", "pred": "B"}])
    with pytest.raises(UserError, match="twice"):
        score_tad(benchmark, tmp_path / "out")
    with pytest.raises(UserError, match="has no exact_answer_action"):
        score_tad(tmp_path / "out", tmp_path / "out")


@given(st.integers(0, 44), st.text('{}[]",:0a\n\r ', max_size=3))
def test_damaged_file_is_read_or_the_error_names_it(tmp_path_factory, offset, noise):
    text = '{"idx": 0, "pred": "B"}\r\n\n{"idx": 1, "pred": "A"}'
    directory = tmp_path_factory.getbasetemp()
    (directory / "fuzzed.jsonl").write_text(text[:offset] + noise + text[offset:])
    try:
        assert len(read_predictions(directory, "fuzzed")) == 2
    except UserError as error:
        assert "fuzzed.jsonl" in str(error)
