"""Tiny quantised language models with adapters, and one loop for the ranks and for one process."""

import bitsandbytes  # noqa: F401 (imported once, before the ranks fork)
import peft
import pytest
import torch
import transformers as hf
from torchao.quantization import Int8WeightOnlyConfig

import shardwise as sw
from tests.support.sampling import EVERYTHING

_REPEATED = "compute_dtype", "two_units"  # on the simulated accelerator, by default
VOCABULARY = 50
FORMATS = {
    "nf4": lambda: hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "double": lambda: hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "bf16 storage": lambda: hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_storage="bfloat16", bnb_4bit_compute_dtype="bfloat16"
    ),
    "int8": lambda: hf.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: hf.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False)),
}


@pytest.fixture(autouse=True)
def eager(request):
    """On a device that it does not know, bitsandbytes compiles its kernels."""
    is_repeat = getattr(request.node, "callspec", None) and request.node.callspec.params.get(
        "repeated"
    )
    if is_repeat and not EVERYTHING and not any(each in request.node.name for each in _REPEATED):
        pytest.skip("set SHARDWISE_ALL_CASES, or pass --simulated")
    with torch.compiler.set_stance("force_eager"):
        yield


def save_base(folder, seed=0, width=64, layers=2):
    torch.manual_seed(seed)
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width + 32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        attention_bias=True,
        initializer_range=0.1,
    )
    model = hf.LlamaForCausalLM(config)
    for name, param in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(param, std=0.1)
    model.save_pretrained(folder)
    return folder


def save_quantised(folder, base, kind):
    load(base, kind).save_pretrained(folder)
    return folder


def load(folder, kind=None, **options):
    """Without a `kind`, as the folder has it."""
    options |= {"quantization_config": FORMATS[kind]()} if kind else {}
    with torch.device("cpu"):
        return hf.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"}, **options)


def moved(plain, device):
    """bitsandbytes leaves the tensors beside an 8-bit weight behind."""
    for weight in plain.to(device).parameters():
        if getattr(weight, "CB", None) is not None:
            weight.CB, weight.SCB = weight.data, weight.SCB.to(device)
    return plain


def load_sharded(*args, **options):
    with sw.sharded_init():
        return load(*args, **options)


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def loss_of(model, rank, step=0):
    generator = torch.Generator().manual_seed(10 * step + rank)
    tokens = torch.randint(VOCABULARY, (2, 5), generator=generator, device="cpu").to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model, optimizer, ranks, steps=range(2)):
    for step in steps:
        for rank in ranks:
            (loss_of(model, rank, step) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def flat(state):
    """A state dict with the tensors inside each wrapper subclass."""
    result = {}
    for name, value in state.items():
        inner = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
        result |= {f"{name}.{each}": getattr(value, each) for each in inner} or {name: value}
    return result


def assert_same_state(model, plain, tolerance=1e-5):
    """Adapters within the tolerance, and the base in every bit."""
    got, wanted = flat(sw.full_state_dict(model)), flat(plain.state_dict())
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        value = value.cpu()
        if "lora_" in name:
            torch.testing.assert_close(got[name], value, atol=tolerance, rtol=0, msg=name)
        elif name.endswith(".bias"):  # bitsandbytes casts a plain model's to its compute dtype
            assert torch.equal(got[name].to(value.dtype), value), name
        else:
            assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (got[name], value))), name
