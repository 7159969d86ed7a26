"""Checks that every Adam kernel must pass, with plain `torch.optim.Adam` as the oracle."""

import dataclasses

import torch
from hypothesis import strategies as st

from shardwise.functional._fused_adam import AdamOptions, adam_update

CPU = torch.device("cpu")
ADAMW = AdamOptions(0.1, 0.9, 0.999, 1e-8, 0.1, decoupled=True)
HALVES = [torch.bfloat16, torch.float16]


def cases(sizes, dtypes):
    return st.fixed_dictionaries(
        {
            "sizes": st.lists(st.sampled_from(sizes), min_size=1, max_size=6),
            "options": st.builds(
                AdamOptions,
                lr=st.sampled_from([1e-3, 0.5, torch.tensor(0.25)]),
                beta1=st.sampled_from([0.0, 0.3, 0.9]),
                beta2=st.sampled_from([0.0, 0.5, 0.999]),
                eps=st.sampled_from([1e-3, 0.5]),
                weight_decay=st.sampled_from([0.0, 0.25]),
                decoupled=st.booleans(),
                bias_correction=st.booleans(),
                maximize=st.booleans(),
            ),
            "dtype": st.sampled_from(dtypes),
            "grad_dtype": st.sampled_from([None, *HALVES]),
            "copy_dtype": st.sampled_from([None, *HALVES]),
            "factor": st.sampled_from([None, 0.0, 0.37, 2.0**-10]),
        }
    )


def oracle_step(master, grad, exp_avg, exp_avg_sq, step, options):
    """What `torch.optim.Adam` makes of copies of these tensors."""
    lr, eps, decay = float(options.lr), options.eps, options.weight_decay
    if not options.bias_correction:
        # These settings cancel the corrections that torch always applies.
        first = 1 - options.beta1 ** (step + 1)
        root_second = (1 - options.beta2 ** (step + 1)) ** 0.5
        lr, eps = lr * first / root_second, eps / root_second
        decay = decay * root_second / first if options.decoupled else decay
    param = master.clone()
    param.grad = grad
    oracle = torch.optim.Adam(
        [param],
        lr,
        (options.beta1, options.beta2),
        eps,
        decay,
        maximize=options.maximize,
        decoupled_weight_decay=options.decoupled,
    )
    moments = {"exp_avg": exp_avg.clone(), "exp_avg_sq": exp_avg_sq.clone()}
    oracle.state[param] = {"step": torch.tensor(float(step)), **moments}
    oracle.step()
    return param, *moments.values()


def check_against_torch(sizes, options, dtype, grad_dtype, copy_dtype, factor, device=CPU):
    generator = torch.Generator().manual_seed(0)

    def column(dtype, low=-1.0):
        # Views of one buffer, as in a bucket: an overrun lands in a neighbour and is seen.
        flat = torch.empty(sum(sizes)).uniform_(low, 1, generator=generator)
        return list(flat.to(device, dtype).split(sizes))

    masters, exp_avgs, exp_avg_sqs = column(dtype), column(dtype), column(dtype, low=0.1)
    copies = copy_dtype and column(copy_dtype)
    steps = [torch.tensor(3.0 * index, device=device) for index in range(len(sizes))]
    grad_factor = None if factor is None else torch.tensor(factor, device=device)
    tolerance = 2e-6 if dtype == torch.float32 else 1e-13
    for step in range(2):
        grads = column(grad_dtype or dtype)
        untouched = torch.cat(grads)
        counts = [3 * index + step for index in range(len(sizes))]
        scaled = [grad.to(dtype) * (1 if factor is None else grad_factor) for grad in grads]
        rows = zip(masters, scaled, exp_avgs, exp_avg_sqs, counts, strict=True)
        expected = [oracle_step(*row, options) for row in rows]

        adam_update(masters, grads, exp_avgs, exp_avg_sqs, steps, copies, options, grad_factor)

        actual = list(zip(masters, exp_avgs, exp_avg_sqs, strict=True))
        # The update is lr * m / (sqrt(v) + eps): its error grows with its own size.
        largest = max((float(row[0].abs().max()) for row in expected if row[0].numel()), default=1)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * largest)
        assert [int(count) - 1 for count in steps] == counts
        assert torch.equal(torch.cat(grads), untouched)
        if copies:
            assert torch.equal(torch.cat(copies), torch.cat(masters).to(copy_dtype))


def fresh(sizes, grad_dtype=torch.float32, device=CPU):
    """The first five arguments of `adam_update`."""
    generator = torch.Generator().manual_seed(0)
    masters, grads = torch.randn(2, sum(sizes), generator=generator).to(device)
    flats = (masters, grads.to(grad_dtype), torch.zeros_like(masters), torch.zeros_like(masters))
    steps = [torch.zeros((), device=device) for _ in sizes]
    return [*(list(flat.split(sizes)) for flat in flats), steps]


def check_casts(device):
    """Every 16-bit value widens, and the values at every rounding boundary narrow, as in torch."""
    every = torch.arange(1 << 16, device=device).to(torch.int16)
    still = dataclasses.replace(ADAMW, lr=0.0, beta1=0.0)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for dtype, tie in zip(HALVES, (1 << 15, 1 << 12), strict=True):
        wide = every.view(dtype).float()
        arguments = fresh([len(wide)], dtype, device)
        arguments[1][0].copy_(every.view(dtype))
        adam_update(*arguments, None, still)
        # An infinite gradient makes a NaN moment, in torch too.
        expected = torch.zeros_like(wide).lerp(wide, 1.0)
        torch.testing.assert_close(arguments[2][0], expected, **exactly)

        ordered = wide.sort().values
        midpoints = (ordered[1:] / 2 + ordered[:-1] / 2).view(torch.int32)
        ties = torch.cat([midpoints, wide.view(torch.int32) + tie])
        values = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
        values = torch.cat([wide, values, wide.new_tensor([7e4, -1e30, 1e-30])])
        arguments = fresh([len(values)], device=device)
        arguments[0][0].copy_(values)
        copy = torch.zeros_like(values, dtype=dtype)
        adam_update(*arguments, [copy], still)
        torch.testing.assert_close(copy, values.to(dtype), **exactly)
