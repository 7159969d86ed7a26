"""One training job that takes any set of features, on the ranks and in plain PyTorch."""

import contextlib
import gc

import peft
import torch
import transformers as hf

import shardwise as sw
from tests.params import quantised
from tests.support.training import SMALL_BUCKET_MB

# The rows of the table in docs/combinations.md.
FEATURES = {
    "Stage 1": "stage1",
    "Stage 2": "stage2",
    "Stage 3": "stage3",
    "Hybrid sharding": "replicas",
    "Tensor parallelism": "tensor_parallel",
    "Context parallelism": "context_parallel",
    "Expert parallelism": "expert_parallel",
    "compute_dtype": "dtype",
    "offload": "offload",
    "chunked_loss": "chunked_loss",
    "recompute": "recompute",
    "memory": "memory",
    "sharded_init": "sharded_init",
    "LoRA": "lora",
    "Quantised base": "quantised",
    "Whole-tensor optimizer": "adafactor",
    "torch.compile": "compile",
    "Accumulation": "accumulation",
    "Clipping": "clipping",
    "GradScaler": "scaler",
    "weighted": "weighted",
    "join": "join",
    "Different paths": "paths",
    "Checkpoints": "resuming",
    "step_in_backward": "step_in_backward",
}
AXES = {"replicas", "tensor_parallel", "context_parallel", "expert_parallel"}
# What one process does differently for a feature. All others must leave its result as it is.
SEEN_BY_ONE_PROCESS = {
    *("expert_parallel", "dtype", "memory", "lora", "quantised", "adafactor", "accumulation"),
    *("clipping", "scaler", "weighted", "join", "paths", "resuming"),
}
WORDS, LAYERS, MAX_NORM, LOSS_SCALE = 53, 2, 0.3, 256.0
SIZES = {
    "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": LAYERS,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1,
    "tie_word_embeddings": True, "use_cache": False,
}  # fmt: skip
CLASSES = hf.LlamaForCausalLM, hf.MixtralForCausalLM  # imported before the ranks fork


def new_model(has_experts):
    torch.manual_seed(0)
    kind = CLASSES[has_experts]
    # Every token takes every expert, so that no rounding can change a choice.
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3} if has_experts else {}
    return kind(kind.config_class(**SIZES, **experts))


def save_bases(folder):
    for has_experts in False, True:
        new_model(has_experts).save_pretrained(folder / f"base-{has_experts}")


def build(features, folder, context=contextlib.nullcontext):
    has_experts = "expert_parallel" in features
    with context():
        if "quantised" in features:
            model = quantised.load(folder / f"base-{has_experts}", "nf4")
        else:
            model = new_model(has_experts)
    if features & {"lora", "quantised"}:
        targets = ["q_proj", "v_proj", "o_proj", *(() if has_experts else ("up_proj", "down_proj"))]
        stacked = ["experts.down_proj"] if has_experts else None
        model = quantised.adapted(model, target_modules=targets, target_parameters=stacked)
    return model.train()


def new_optimizer(features, params):
    """With so large an epsilon, a gradient that is wrong by a factor changes the update."""
    if "adafactor" in features:
        return torch.optim.Adafactor(params, lr=0.05, eps=(0.05, 0.1))
    return torch.optim.AdamW(params, lr=0.01, eps=0.05)


def dtype_of(features):
    if "dtype" not in features:
        return None
    return torch.float16 if "scaler" in features else torch.bfloat16


def phases(features):
    """The steps before and after a checkpoint."""
    return [range(2), range(2, 4)] if "resuming" in features else [range(3)]


def has_run_out(features, rank, step, steps):
    return "join" in features and rank == 1 and step == steps[-1]


def micro_batches(features, rank, step):
    """Tokens and labels. Ranks differ in both, and in how many labels count."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    shape = 1 + ("accumulation" in features), 2, 97 if "memory" in features else 11
    for tokens in torch.randint(WORDS, shape, generator=generator, device="cpu"):
        labels = tokens.clone()
        labels[0, : 2 + 2 * rank] = -100
        yield tokens, labels


def count_of(batches):
    return sum(int((labels[:, 1:] != -100).sum()) for _, labels in batches)


def loss_of(model, features, rank, step, batch, device):
    skips_a_layer = "paths" in features and (rank + step) % 2
    model.config.num_hidden_layers = LAYERS - skips_a_layer
    tokens, labels = (each.to(device) for each in batch)
    return model(input_ids=tokens, labels=labels, use_cache=False).loss


def compiling(features):
    """On a device that it does not know, bitsandbytes would compile its kernels."""
    return torch.compiler.set_stance("default" if "compile" in features else "force_eager")


def one_process(features, data_size, folder, device):
    """The trainable weights at the start and at the end."""
    model = quantised.moved(build(features, folder), device)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    start = {name: param.detach().clone() for name, param in trained.items()}
    masters = {name: value.clone() for name, value in start.items()}
    optimizer = new_optimizer(features, masters.values())
    scale = LOSS_SCALE if "scaler" in features else 1
    for param in model.parameters():
        if dtype_of(features) and param.is_floating_point():
            param.data = param.data.to(dtype_of(features))
    for steps in phases(features):
        for step in steps:
            ranks = [r for r in range(data_size) if not has_run_out(features, r, step, steps)]
            batches = [(r, batch) for r in ranks for batch in micro_batches(features, r, step)]
            for rank, batch in batches:
                share = 1 / (1 + ("accumulation" in features))
                if "weighted" in features:
                    share = data_size * count_of([batch]) / count_of(each for _, each in batches)
                (loss_of(model, features, rank, step, batch, device) * share * scale).backward()
                for name, param in trained.items():
                    if param.grad is not None:
                        term, master = param.grad.float() / scale / data_size, masters[name]
                        master.grad = term if master.grad is None else master.grad + term
                model.zero_grad()
            if "clipping" in features:
                assert torch.nn.utils.clip_grad_norm_(masters.values(), MAX_NORM) > MAX_NORM
            optimizer.step()
            optimizer.zero_grad()
            for name, param in trained.items():
                param.data.copy_(masters[name])
    return start, masters


def shard(features, folder, memory):
    context = sw.sharded_init if "sharded_init" in features else contextlib.nullcontext
    model = build(features, folder, context)
    for axis in sorted(features & AXES - {"replicas"}):
        getattr(sw, axis)(model)
    optimizer = sw.shard(
        model,
        new_optimizer(features, [param for param in model.parameters() if param.requires_grad]),
        stage=1 if "stage1" in features else 2 if "stage2" in features else 3,
        compute_dtype=dtype_of(features),
        memory=memory,
        bucket_mb=4 * SMALL_BUCKET_MB,
        **{"offload": "disk", "offload_dir": folder / "offload"} if "offload" in features else {},
        **{name: name in features for name in ("chunked_loss", "recompute", "step_in_backward")},
    )
    if "compile" in features:
        torch.compiler.reset()
        base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        for block in base.model.layers:
            block.compile(backend="aot_eager")
    return model, optimizer


def train(world, features, model, optimizer, steps):
    rank, recomputed = world.data_rank, 0
    scalers = [sw.GradScaler(init_scale=LOSS_SCALE)] if "scaler" in features else []
    with optimizer.join(*scalers) if "join" in features else contextlib.nullcontext():
        for step in steps:
            if has_run_out(features, rank, step, steps):
                break
            batches = list(micro_batches(features, rank, step))
            for batch in batches:
                with contextlib.nullcontext() if batch is batches[-1] else optimizer.no_sync():
                    loss = loss_of(model, features, rank, step, batch, world.device)
                    if "weighted" in features:
                        loss = sw.weighted(loss, count_of([batch]), total=count_of(batches))
                    else:
                        loss = loss / len(batches)
                    (scalers[0].scale(loss) if scalers else loss).backward()
            if "clipping" in features:
                for scaler in scalers:
                    scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(MAX_NORM)
            for scaler in scalers:
                scaler.step(optimizer)
                scaler.update()
            if not scalers:
                optimizer.step()
            optimizer.zero_grad()
            recomputed += optimizer.stats().get("recomputed_blocks", 0)
    return recomputed


def tight_limit(world, features, folder):
    """Just below what the job takes if it recomputes no more than it was asked to."""
    probe = features - {"join", "paths"}
    model, optimizer = shard(probe, folder, "10MB")  # an accelerator reserves a share of this
    gc.collect()  # the tensors of earlier jobs count
    train(world, probe, model, optimizer, range(1))
    peak = optimizer.stats()["expected_peak_bytes"]
    del model, optimizer
    gc.collect()
    return int(peak * (1.1 if "recompute" in features else 0.95))


def on_the_ranks(world, features, folder):
    """The trainable weights at the end."""
    memory = tight_limit(world, features, folder) if "memory" in features else None
    checkpoint = folder / "-".join(sorted(features))
    for steps in phases(features):
        model, optimizer = shard(features, folder, memory)
        if steps[0]:
            sw.load(checkpoint, model, optimizer)
        recomputed = train(world, features, model, optimizer, steps)
        # On an accelerator the probe's peak can be room for temporaries, and not activations.
        is_forced = "recompute" in features or (memory and world.device.type == "cpu")
        assert recomputed or not is_forced, "no block was recomputed"
        assert optimizer.stats()["disk_bytes"] or "offload" not in features
        if "resuming" in features and not steps[0]:
            sw.save(checkpoint, model, optimizer)
            del model, optimizer
            gc.collect()
    state = sw.full_state_dict(model)
    return {name: state[name] for name, param in model.named_parameters() if param.requires_grad}


def axes_of(features):
    return dict.fromkeys(sorted(features & AXES), 2)


def size_of(features):
    """Beside any one axis there are two ranks to shard over."""
    return 4 if features & AXES else 2


def data_size_of(features):
    return size_of(features) >> len(features & {"tensor_parallel", "context_parallel"})
