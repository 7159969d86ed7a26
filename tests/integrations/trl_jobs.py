"""Tiny jobs for TRL's trainers, each of which runs on the stock class and on ours."""

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import shardwise as sw
from shardwise.integrations import trl as ours
from tests.integrations.trainers import (
    GLOBAL_BATCH,
    SIZES,
    VOCABULARY,
    arguments,
    llama,
    mixtral,
    texts,
)

datasets.disable_progress_bars()
hf.logging.disable_progress_bar()
END = 1
# Imported here, and not in every rank.
STOCK = {
    name: (getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"))
    for name in ("SFT", "DPO", "GRPO", "Reward", "KTO", "RLOO", "Distillation")
}
SCORER = hf.LlamaForSequenceClassification
NOT_COMPARED = "runtime", "per_second", "step_time", "flos"


def tokenizer():
    words = {"<e>" if index == END else str(index): index for index in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<e>",
        pad_token="0",
        model_input_names=["input_ids", "attention_mask"],
    )


def policy(**options):
    """Its weights are large enough for its completions to depend on the prompt."""
    return llama(initializer_range=0.3, eos_token_id=END, bos_token_id=None, **options)


def scorer():
    torch.manual_seed(2)
    return SCORER(hf.LlamaConfig(**SIZES, num_labels=1, pad_token_id=0, initializer_range=0.3))


def write_models(folder):
    """For the jobs that load by name, as GRPO's reference model always is."""
    models = {"policy": policy(tie_word_embeddings=True), "scorer": scorer()}
    models["mixture"] = mixtral(initializer_range=0.3, eos_token_id=END, bos_token_id=None)
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)


def adapter(**options):
    return peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def rows(name, count, seed=0):
    def words(seed):
        return [
            " ".join(["", *map(str, each["input_ids"].tolist())]) for each in texts(count, seed)
        ]

    columns = {"prompt": words(seed)}
    if name in ("SFT", "KTO"):
        columns["completion"] = words(seed + 10)
    if name == "KTO":
        columns["label"] = [index % 3 > 0 for index in range(count)]
    if name in ("DPO", "Reward"):
        columns |= {"chosen": words(seed + 10), "rejected": words(seed + 20)}
    return datasets.Dataset.from_dict(columns)


def length(completion_ids, **_):
    return [len(ids) + sum(ids) % 5 / 4 for ids in completion_ids]


class Greedy:
    """Completions that differ within a group, and yet are the same on any number of ranks."""

    def _tokenize_prompts(self, prompts):
        ids, images = super()._tokenize_prompts(prompts)
        return [[*each, 5 + index % 2] for index, each in enumerate(ids)], images


def build(folder, name, options=None, *, model=policy, args=None, bases=(), ranks=1, **given):
    """Our trainer, or without `options` the stock one. With 13 rows the last batch has one."""
    kind, config = STOCK[name]
    if options is not None:
        kind = getattr(ours, kind.__name__, None) or type(name, (ours.TrainerMixin, kind), {})
        ranks = sw.init().data_size
    defaults = {"bf16": False, "gradient_checkpointing": False}
    if name != "Reward":
        defaults["pad_to_multiple_of"] = None
    if name in ("GRPO", "RLOO", "Distillation"):
        defaults |= {"max_completion_length": 5, "max_steps": 2}
        defaults["generation_kwargs"] = {
            "do_sample": name != "Distillation" and Greedy not in bases
        }
    if name in ("GRPO", "RLOO"):
        defaults["num_generations"] = 2
        given.setdefault("reward_funcs", [length])
    if name in ("GRPO", "RLOO") and Greedy in bases:  # whole groups on each rank
        for use in "train", "eval":
            defaults[f"per_device_{use}_batch_size"] = 2 * GLOBAL_BATCH // ranks
    given = {"train_dataset": rows(name, 13), "eval_dataset": rows(name, 10, seed=1)} | given
    given = {key: value() if key.endswith("_model") else value for key, value in given.items()}
    if isinstance(given.get("reward_funcs"), list):
        given["reward_funcs"] = list(given["reward_funcs"])  # TRL fills it with models
    model = model if isinstance(model, str) else model()
    if name in ("GRPO", "RLOO") and not isinstance(model, str):
        model.generation_config.eos_token_id = list(range(1, 12))  # so that lengths differ
    trainer = type(name, (*bases, kind), {})(
        model=model,
        args=arguments(folder, ranks, config, **defaults | (args or {})),
        processing_class=tokenizer(),
        **given,
        **options or {},
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer):
    logged = [
        {key: value for key, value in log.items() if not key.endswith(NOT_COMPARED)}
        for log in trainer.state.log_history
    ]
    is_ours = isinstance(trainer, ours.TrainerMixin)
    models = {"model": trainer.model, "reference": getattr(trainer, "ref_model", None)}
    return {"logged": logged} | {
        name: dict(sw.full_state_dict(model) if is_ours else model.state_dict())
        for name, model in models.items()
        if model is not None
    }
