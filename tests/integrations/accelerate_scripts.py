"""Accelerate scripts as people write them. Each takes the class to use, ours or the stock one."""

import functools

import accelerate
import torch
from accelerate.utils import DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.integrations.accelerate import Accelerator
from tests.integrations.trainers import Stream, collate, llama, texts
from tests.support import devices

STOCK = functools.partial(accelerate.Accelerator, cpu=True)


def ours(**options):
    return functools.partial(Accelerator, **options)


def weights(accelerator, model):
    state = accelerator.get_state_dict(model)
    return {name: value.cpu().clone() for name, value in state.items()}


def language_model(make, model=llama, stream=False, apart=False, **stock):
    """After transformers' run_clm_no_trainer.py. No batch size divides the data."""
    torch.manual_seed(0)
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3)
    accelerator = make(gradient_accumulation_steps=2, dataloader_config=config, **stock)
    model = model()
    rows = [dict.fromkeys(each, each["input_ids"].repeat(3)[:7]) for each in texts(19)]
    train = DataLoader(Stream(rows) if stream else texts(19), 2, not stream, collate_fn=collate)
    held_out = DataLoader(Stream(rows[:7]) if stream else texts(7, 1), 2, collate_fn=collate)
    if apart:
        model = accelerator.prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    span = 5 * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=span)
    if not apart:
        optimizer, model = accelerator.prepare(optimizer, model)
    optimizer, train, held_out, scheduler = accelerator.prepare(
        optimizer, train, held_out, scheduler
    )
    seen = []
    for epoch in range(2):
        for batch in train if epoch else accelerator.skip_first_batches(train, 1):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen += [accelerator.gather(loss.detach()[None]), accelerator.reduce(loss.detach())]
    model.eval()
    names = []
    for batch in held_out:
        with torch.no_grad():
            logits = accelerator.pad_across_processes(model(**batch).logits, dim=1)
        seen.append(accelerator.gather_for_metrics(logits))
        names += accelerator.gather_for_metrics([str(row[0].item()) for row in batch["input_ids"]])
    with accelerator.split_between_processes([1, 2, 3]) as own:
        names += accelerator.gather_for_metrics(list(map(str, own)))
    numbers = [each.float().cpu() for each in seen], scheduler.get_last_lr()
    return numbers, weights(accelerator, model), torch.tensor(list(map(int, names)))


class Net(nn.Module):
    def __init__(self, seed, inputs=5, outputs=5):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(inputs, 9), nn.Tanh(), nn.Linear(9, outputs))

    def forward(self, x):
        return self.layers(x)


def batches(accelerator, count=3, first=0):
    for step in range(first, first + count):
        everyone = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))
        yield everyone.chunk(accelerator.num_processes)[accelerator.process_index].to(
            accelerator.device
        )


def adam(params):
    return torch.optim.Adam(params, lr=0.03, eps=1e-3)


def several_models(make, one_by_one):
    """Two models under one optimizer, one under two, and a teacher."""
    accelerator = make()
    encoder, decoder, critic, teacher = Net(0), Net(1), Net(2, outputs=1), Net(3)
    parts = [
        adam([*encoder.parameters(), *decoder.parameters()]),
        encoder,
        critic,
        adam(critic.layers[0].parameters()),
        decoder,
        torch.optim.Adagrad(critic.layers[2].parameters(), 0.1, initial_accumulator_value=0.5),
    ]
    prepared = map(accelerator.prepare, parts) if one_by_one else accelerator.prepare(*parts)
    both, encoder, critic, lower, decoder, upper = prepared
    teacher = accelerator.prepare_model(teacher.requires_grad_(False), evaluation_mode=True)
    for x in batches(accelerator):
        made = decoder(encoder(x))
        accelerator.backward((critic(made.detach()) - 1).square().mean())
        for optimizer in lower, upper:
            optimizer.step()
            optimizer.zero_grad()
        accelerator.backward((made - teacher(x)).square().mean())
        accelerator.clip_grad_norm_(decoder.parameters(), 0.1)
        accelerator.clip_grad_value_(encoder.parameters(), 0.01)
        both.step()
        both.zero_grad()
    if isinstance(accelerator, Accelerator):
        assert sw.is_sharded(teacher.layers[0].weight) == sw.is_sharded(critic.layers[0].weight)
    return [weights(accelerator, each) for each in (encoder, decoder, critic)]


def uneven(make):
    """The ranks have two batches and one."""
    accelerator, model = make(), Net(0)
    data = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    model, optimizer, loader = accelerator.prepare(
        model, adam(model.parameters()), DataLoader(data, 2)
    )
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for x in loader:
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return weights(accelerator, model)


def fresh_state():
    """Accelerate keeps the precision and the device of a process's first Accelerator."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    devices.stop_placing()
