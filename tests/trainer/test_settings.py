import dataclasses
from typing import Literal

import pytest

from speedrun.config import as_flags, read_settings
from speedrun.data import fineweb
from speedrun.errors import Refusal
from train_gpt import Settings

import toy


def config(name):
    return read_settings(Settings, ["--config", str(toy.ROOT / "configs" / f"{name}.toml")])


def test_flags_override_the_file_wherever_they_stand(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes(b"\xef\xbb\xbfsteps = 7\r\n\r\nseed = 3\r\narena_density = 1\r\nlean = false\r\n")
    settings = read_settings(Settings, ["--steps", "9", "--config", str(path), "--lean=true"])
    assert settings == Settings(steps=9, seed=3, arena_density=1.0, lean=True)


def test_a_later_config_file_overrides_an_earlier_one_and_keeps_the_rest(tmp_path):
    (tmp_path / "a.toml").write_text("steps = 7\nseed = 3\nnum_layers = 2")
    (tmp_path / "b.toml").write_text("steps = 8\nseed = 4")
    flags = ["--seed", "5", "--config", str(tmp_path / "a.toml"), f"--config={tmp_path}/b.toml"]
    assert read_settings(Settings, flags) == Settings(num_layers=2, steps=8, seed=5)


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (float, "1e-05", 1e-05),
        (float, "1", 1.0),
        (float, ".5", 0.5),
        (int, "524_288", 524288),
        (bool, "False", False),
        (Literal[1, 2], "2", 2),
        (int | str, "3", 3),
        (str | None, "3", "3"),
        (int | None, "null", None),
        (tuple[tuple[int, float], ...], "[[1, .5]]", ((1, 0.5),)),
        (list[str], "[a.b=3, c]", ["a.b=3", "c"]),
    ],
)
def test_a_setting_of_the_users_own_is_read_by_its_type(hint, text, value):
    own = dataclasses.make_dataclass("Own", [("mine", hint)], namespace={"__module__": __name__})
    for flags in (["--mine", text], as_flags({"mine": value})):
        assert repr(read_settings(own, flags).mine) == repr(value)


@pytest.mark.parametrize("text", ["123", "null", "true", "{a: b}", "[x]", "né #1"])
def test_text_stays_text(text):
    assert read_settings(Settings, ["--out_dir", text]).out_dir == text


@pytest.mark.parametrize(("text", "value"), [("true", True), ("false", False), ("offline", "offline")])
def test_wandb_is_a_switch_or_a_mode(text, value):
    assert read_settings(Settings, ["--wandb", text]).wandb == value


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--stepz 3", "unknown setting stepz in the command line; did you mean steps?"),
        ("--ffn-cache=dense", "did you mean ffn_cache?"),
        ("--step 3", "did you mean steps?"),
        ("--zzz 1", "--help lists"),
        ("--steps many", "steps is 'many' in the command line; it must be a whole number"),
        ("--steps 1.5", "a whole number"),
        ("--steps true", "a whole number"),
        ("--steps null", "a whole number"),
        ("--steps 0", "at least 1"),
        ("--arena_density 25", "at most 1"),
        ("--arena_density nan", "a number"),
        ("--lean maybe", "true or false"),
        ("--resume", "true or false for a switch"),
        ("--ffn_cache sparse", "dense or bitsparse or checkpoint"),
        ("--wandb maybe", "true or false or online or offline"),
        ("--train_files a.bin b.bin", "quote a glob"),
        ("--config absent.toml", "cannot read absent.toml"),
        ("--model_dim 200", "model_dim 200 is not a multiple of the head size, 128; try --model_dim 128"),
        ("--batch_tokens 5000", "try --batch_tokens 4096"),
        ("--val_tokens 100", "try --val_tokens 1024"),
    ],
)
def test_bad_flags(refusal, flags, words):
    assert words in refusal(*flags.split())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"num_layer = 2", "did you mean num_layers?"),
        (b"[model]\nnum_layers = 2", "unknown setting model"),
        (b"steps = 2.5", "a whole number"),
        (b"lean = 1", "true or false"),
        (b"out_dir = 5", "text in quotes"),
        (b"out_dir = 2026-01-02", "text in quotes"),
        (b"ffn_cache = dense", "line 1"),
        ("steps = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(refusal, tmp_path, content, words):
    (tmp_path / "a.toml").write_bytes(content)
    line = refusal("--config", tmp_path / "a.toml")
    assert words in line and "a.toml" in line


def test_any_flat_dataclass_can_be_read():
    @dataclasses.dataclass
    class Sweep:
        name: str
        rows: list[int] = dataclasses.field(default_factory=list)
        arms: tuple[Literal["a", "b"], ...] = ("a",)
        limit: float | None = 1.0

    flags = ["--name", "x", "--rows", "[1, 2]", "--arms", "[b, a]", "--limit", "null"]
    assert read_settings(Sweep, flags) == Sweep("x", [1, 2], ("b", "a"), None)
    with pytest.raises(Refusal, match="each item a whole number"):
        read_settings(Sweep, ["--name", "x", "--rows", "[1, x]"])
    with pytest.raises(Refusal, match="pass --name"):
        read_settings(Sweep, [])


def test_the_defaults_are_the_recipe_with_bitsparse_and_lean():
    settings = read_settings(Settings, [])
    assert (settings.ffn_cache, settings.lean, settings.arena_density) == ("bitsparse", True, 0.25)
    assert fineweb.shards_for(settings.steps, settings.batch_tokens) == 18


def test_the_papers_configs_differ_only_in_the_cache():
    caches = {
        "dense": "dense",
        "bitsparse": "bitsparse",
        "bitsparse_signpacked": "bitsparse",
        "checkpoint": "checkpoint",
    }
    for name, cache in caches.items():
        assert config(name) == Settings(
            ffn_cache=cache, sign_packing="sign" in name, lean=False, out_dir=f"runs/{name}"
        )


def test_every_config_loads_and_every_setting_is_documented():
    assert all(config(path.stem) != Settings() for path in (toy.ROOT / "configs").glob("*.toml"))
    page = (toy.ROOT / "docs" / "settings.md").read_text()
    assert [field.name for field in dataclasses.fields(Settings) if f"| `{field.name}` |" not in page] == []
