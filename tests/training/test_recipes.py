import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.recipes import (
    list_presets,
    load_recipe,
    read_preset_description,
    read_recipe,
    save_recipe,
)


@pytest.mark.parametrize("name", list_presets("compact"))
def test_preset_has_description_and_round_trips(name, tmp_path):
    recipe = load_recipe("compact", name.upper(), ["seed=7"])
    save_recipe(tmp_path, recipe)
    assert read_recipe(tmp_path) == load_recipe("compact", str(tmp_path / "recipe.toml")) == recipe
    assert recipe.seed == 7 and read_preset_description("compact", name).endswith(".")


def test_recipe_parsing_tolerates_bom_case_hyphens_and_quoted_numbers(tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbf\r\nSteps = "70"\r\nlearning-rate = 1e-4\r\nprecision = "BF16"'
    )
    recipe = load_recipe("compact", str(tmp_path / "mine.toml"))
    assert (recipe.steps, recipe.learning_rate, recipe.precision) == (70, 1e-4, "bf16")
    assert recipe.checkpoint_every == load_recipe("compact").checkpoint_every


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step = 5", "unknown field `step`"),
        ("steps = 0", ">= 1"),
        ("learning_rate = nan", "learning_rate"),
        ("steps: 5", "not TOML"),
        ("steps = 5\nSTEPS = 6", "twice"),
        ("format = 2", "newer"),
        ('model = "other"', "other"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_recipe("compact", str(tmp_path / "bad.toml"))


@given(
    st.sampled_from(["steps", "width", "precision", "format", "model", ""]),
    st.text("0159.-e\"'[]{}=a \n", max_size=8),
)
def test_any_text_gives_recipe_or_user_error(tmp_path_factory, name, value):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text(f"{name} = {value}")
    try:
        assert load_recipe("compact", str(path)).steps >= 1
    except UserError as error:
        assert "fuzzed.toml" in str(error)
