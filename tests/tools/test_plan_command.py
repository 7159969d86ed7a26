"""`shardwise plan`, and the ways in which people write its arguments and files."""

import json
import sys

import pytest
import transformers

import shardwise as sw
from shardwise._settings import parse_bytes
from shardwise._tools.plan.planner import parameter_count
from tests.tools.test_command_line import only_error, shardwise  # noqa: F401  (a fixture)

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = json.dumps(CONFIG, indent=2)
PARAMETERS = 2 * 100 * 16 + 4 * 16 * 16 + 3 * 16 * 24 + 3 * 16


@pytest.fixture
def plan(shardwise, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")  # the command would leave it set
    return lambda *words: shardwise("plan", *words)


def test_a_table_and_json_say_the_same(plan):
    words = "7.5B", "--ranks", 64, "--memory", "16GB", "--reduce-dtype", "bf16"
    status, table, errors = plan(*words)
    assert (status, errors) == (0, "")
    assert "Recommended: stage 3\n" in table
    result = json.loads(plan(*words, "--json")[1])
    assert result == sw.plan("7.5B", 64, "16GB", reduce_dtype="bf16").to_dict()
    assert result["recommended"]["name"] == "stage 3"
    assert [each["fits"] for each in result["strategies"][:4]] == [False, False, False, True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_any_editor_saves_it(plan, tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    for model in tmp_path, tmp_path / "config.json":
        assert json.loads(plan(model, "--json")[1])["parameters"] == PARAMETERS


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_kernel_that_the_configuration_names_is_not_loaded(key):
    assert sw.plan(CONFIG | {key: "owner/kernel"}) == sw.plan(CONFIG)


@pytest.mark.parametrize(
    ("named", "built"),
    [
        ("LlamaModel", "LlamaModel"),
        (["LlamaForRewards"], "LlamaForCausalLM"),
        (["GPT2LMHeadModel"], "LlamaForCausalLM"),
    ],
)
def test_another_class_than_the_configuration_names_is_noted(named, built):
    plan = sw.plan(CONFIG | {"architectures": named})
    assert plan.model == built
    assert any("The configuration names" in note for note in plan.notes) == (named != built)


def test_the_advice_repeats_an_option_of_init(plan):
    table = plan("7B", "--ranks", 2, "--device", "cpu", "--no-shared-memory")[1]
    assert 'sw.init(device="cpu", shared_memory=False)' in table


def test_the_options_for_activations_and_lora_reach_the_plan(plan, tmp_path):
    (tmp_path / "config.json").write_text(TEXT)
    words = "--lora", 4, "--chunked-loss", "--recompute", "--seq-len", 16, "--json"
    options = {"lora": 4, "chunked_loss": True, "checkpointing": True, "sequence_length": 16}
    result = json.loads(plan(tmp_path, *words)[1])
    assert result == sw.plan(CONFIG, **options).to_dict()
    assert result["parameters"] == PARAMETERS + 4 * (4 * (16 + 16) + 3 * (16 + 24))


def test_a_hub_name_fetches_only_the_configuration(plan, tmp_path, monkeypatch):
    asked = []
    (tmp_path / "fetched").write_text(TEXT)
    monkeypatch.setattr(
        transformers.utils, "cached_file", lambda *args: asked.append(args) or tmp_path / "fetched"
    )
    assert json.loads(plan("owner/model", "--json")[1])["parameters"] == PARAMETERS
    assert asked == [("owner/model", "config.json")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        (TEXT[:-9], "is not JSON"),
        ("[]", "no JSON object"),
        ("{}", 'no "model_type"'),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}', "no remote code"),
        ('{"model_type": "Llama"}', "is it 'llama'"),
        (json.dumps(CONFIG | {"hidden_size": "wide"}), "No model can be built"),
    ],
)
def test_a_bad_configuration_is_one_line(plan, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert message in only_error(plan(tmp_path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing/config.json", "no file or folder"),
        ("owner/not-cached", "the hub gave no config.json"),
        ("7,5B", "such as 7.5B"),
        ("7.5", "as in 7.5B"),
        ("7B --memory 80", "with a unit"),
        ("7B --memory 81920", "with a unit"),
        ("7B --no-shared-memory", "Only CPU ranks"),
        ("7B --memory lots", "with a unit"),
        ("7B --ranks 0", "at least 1"),
        ("7B --ranks eight", "--ranks"),
        ("7B --ranks 8 --hosts 3", "does not divide"),
        ("7B --dtype int8", "compute_dtype"),
        ("7B --optimizer lion", "adamw"),
        ("7B --optimizer muon", "shapes"),
        ("7B --device abacus", "gpu or cpu"),
        ("7B --batch-size 4", "configuration"),
        ("7B --chunked-loss", "configuration"),
        ("7B --lora 8", "configuration"),
        ("7B --lora 0", "at least 1"),
        ("7B --recompute 2", "from 0 to 1"),
        ("7B --recompute 0.5 --checkpointing", "only one"),
    ],
)
def test_a_bad_argument_is_one_line(plan, words, message):
    assert message in only_error(plan(*words.split()))


def test_a_folder_without_a_configuration_is_one_line(plan, tmp_path):
    assert "config.json: No such file" in only_error(plan(tmp_path))


def test_only_a_configuration_needs_transformers(plan, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text(TEXT)
    assert "pip install transformers" in only_error(plan(tmp_path))
    assert plan("7B")[0] == 0


def test_sizes_and_counts_are_read_in_their_usual_spellings():
    for size in "80GB", "80 GB", "80G", " 80gb ", "80,000 MB", "0.08TB", "8e10", 80e9:
        assert parse_bytes(size) == 80 * 10**9, size
    assert parse_bytes("80GiB") == parse_bytes("81920 MiB") == 80 * 2**30
    for count in "7.5B", "7.5b", "7500M", "7.5e9", "7,500,000,000", "7_500_000_000", "7.5 billion":
        assert parameter_count(count) == 7_500_000_000, count
    assert [parameter_count(name) for name in ("gpt2", "7B-chat", "1,5B", "", True)] == [None] * 5
